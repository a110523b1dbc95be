"""Directories whose files are not the dataset are rejected, locally and in an object store."""

import functools
import io
import os
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tallyboost as tb
from tallyboost.io.source import open_data_source

pytestmark = pytest.mark.filterwarnings("ignore:No tree has a split")

TABLE_MARKERS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5f0c.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


@functools.cache
def create_parquet_bytes():
    pq.write_table(pa.table({"x": [1, 2], "y": [0.5, 1.5]}), buffer := io.BytesIO())
    return buffer.getvalue()


def write_object(url, content=None):
    with fsspec.open(url, "wb") as file:
        file.write(create_parquet_bytes() if content is None else content)
    return url


@pytest.fixture(params=["local", "store"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
def test_a_transactional_table_is_read_only_as_a_list_of_files(root, table_format):
    table = f"{root}/lake/table"
    write_object(f"{table}/{TABLE_MARKERS[table_format]}", b"{}")
    write_object(f"{table}/data/day=1/stale.parquet")
    current = [write_object(f"{table}/data/day={day}/current.parquet") for day in (1, 2)]
    suffixes = ["", "/", "/data", "/data/day=1", "/data/*", "/**/*.parquet", "/data/day=1/c*"]
    sources = [root, f"{root}/*", f"{root}/*/*/data/*/*.parquet", [current[0], f"{table}/data/*2"]]
    for source in sources + [table + suffix for suffix in suffixes]:
        with pytest.raises(tb.TallyboostError, match=f"lake/table is an? {table_format} table"):
            open_data_source(source)
    model = tb.train(current, "y", n_estimators=1, objective="reg:squarederror")
    assert model.features == ["x", "day"] and model.report["rows_per_worker"] == [4]
    assert open_data_source(write_object(f"{root}/lake/other/0").removesuffix("0")).row_count == 2


def test_a_link_into_a_transactional_table_is_rejected(tmp_path):
    write_object(f"{tmp_path}/table/metadata/v3.metadata.json", b"{}")
    write_object(f"{tmp_path}/table/data/0.parquet")
    (tmp_path / "link").symlink_to(tmp_path / "table" / "data")
    with pytest.raises(tb.TallyboostError, match="table is an Iceberg table"):
        open_data_source(tmp_path / "link")


def test_other_metadata_is_not_an_iceberg_table(root):
    write_object(f"{root}/metadata/train.metadata.json", b"{}")
    write_object(f"{root}/data/metadata")
    assert open_data_source(f"{root}/data").row_count == 2


def test_output_of_an_unfinished_hadoop_job_is_rejected(root):
    path = write_object(f"{root}/day=1/part-0.parquet")
    write_object(f"{root}/_temporary/0/attempt_1/day=2/part-1.parquet")
    for source in (root, f"{root}/day=1", f"{root}/*/*.parquet"):
        with pytest.raises(tb.TallyboostError, match="has not finished"):
            open_data_source(source)
    assert open_data_source(path).row_count == 2
    write_object(f"{root}/_SUCCESS", b"")
    assert open_data_source(root).row_count == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1.parquet", b"", "has 0 bytes"),
        ("0.parquet.bak", None, "is named like a temporary"),
        ("1.parquet._COPYING_", None, "is named like a temporary"),
    ],
)
def test_an_incomplete_or_temporary_file_is_named(root, name, content, message):
    path = write_object(f"{root}/0.parquet")
    write_object(f"{root}/{name}", content)
    with pytest.raises(tb.TallyboostError, match=f"{name} {message}"):
        open_data_source(root)
    assert open_data_source(path).row_count == 2


def test_overlapping_sources_are_rejected(root):
    path = write_object(f"{root}/day=1/0.parquet")
    for sources in ([path, path], [root, path], [f"{root}/*", f"{root}/day=1/"]):
        with pytest.raises(tb.TallyboostError, match=r"0\.parquet is in the data twice"):
            open_data_source(sources)
    assert open_data_source([path, write_object(f"{root}/day=1/1.parquet")]).row_count == 4


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_and_a_link_to_it_are_rejected(tmp_path, link):
    link(write_object(f"{tmp_path}/day=1/0.parquet"), tmp_path / "latest.parquet")
    with pytest.raises(tb.TallyboostError, match=r"latest\.parquet .* twice, also as .*0\.parquet"):
        open_data_source(tmp_path)


def test_a_delta_table_in_s3_is_rejected(store, bucket):
    store.filesystem.pipe(f"{bucket}/data/{TABLE_MARKERS['Delta']}", b"{}")
    for suffix in ("", "/data", "/data/day=1/", "/data/*/part", "/*/day=1/*"):
        with pytest.raises(tb.TallyboostError, match="data is a Delta table"):
            open_data_source(bucket + suffix, store.options)
    dataset = open_data_source([f"{bucket}/data/day={day}/part" for day in (0, 1)], store.options)
    assert "day" in dataset.schemas[0][1].names and not dataset.ignored_columns
