"""Partition columns depend on the files, not on the notation of their paths or the writer."""

import contextlib
import datetime
import decimal
import functools
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import serialize_model

import tallyboost as tb
from tallyboost.io.source import PARTITION_FIELD_METADATA, open_data_source

pytestmark = pytest.mark.filterwarnings("ignore:No tree has a split")

EXACT_FIT_PARAMS = {
    "n_estimators": 1,
    "learning_rate": 1,
    "reg_lambda": 0,
    "objective": "reg:squarederror",
}
LINEAR_PARAMS = {"learner": "linear", "epochs": 2, "objective": "reg:squarederror"}


def write_file(path, label=0.0, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    row_count = len(next(iter(columns.values()), range(40)))
    table = pa.table({"x": np.arange(row_count) % 2, **columns, "y": np.full(row_count, label)})
    pq.write_table(table, path)
    return path


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    """The dataset's root, and its files in order."""
    root = tmp_path_factory.mktemp("home") / "exp=3" / "sales [eu]"
    paths = [
        write_file(root / f"month={month}" / f"city={city}" / "0.parquet", 3.0 * i + 10 * j)
        for i, month in enumerate(["01", "02", "10"])
        for j, city in enumerate(["New%20York", "Oslo"])
    ]
    return root, paths


@functools.cache
def train_models(root):
    return tb.train(root, "y", **EXACT_FIT_PARAMS), tb.train(root, "y", **LINEAR_PARAMS)


def format_path(path, root, notation):
    """The working directory is the first month, and the home directory is above `exp=3`."""
    return {
        "Path": path,
        "absolute": str(path),
        "relative": str(path.relative_to(root / "month=01", walk_up=True)),
        "trailing slash": f"{path}/" if path.is_dir() else str(path),
        "file URL": f"file://{path}",
        "escaped URL": path.as_uri(),
        "dots": f"{root}/month=02/city=Oslo/.././../{path.relative_to(root)}",
        "double slash": str(path).replace("/month", "//month"),
        "home": f"~/{path.relative_to(root.parents[1])}",
    }[notation]


NOTATIONS = st.sampled_from(
    [
        *("Path", "absolute", "relative", "trailing slash", "file URL", "escaped URL"),
        *("dots", "double slash", "home"),
    ]
)


@given(data=st.data())
def test_any_path_notation_produces_the_same_model_and_scores(sales, data):
    root, paths = sales

    def draw_sources(path):
        choice = data.draw(st.sampled_from(["children", "itself", "*", "**/*.parquet"]))
        if path.is_dir() and choice == "children":
            return [source for child in sorted(path.iterdir()) for source in draw_sources(child)]
        source = format_path(path, root, data.draw(NOTATIONS))
        return [f"{source}/{choice}" if path.is_dir() and "*" in choice else source]

    with contextlib.chdir(root / "month=01"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(root.parents[1]))
        sources, (trees, linear) = draw_sources(root), train_models(root)
        assert trees.features == ["x", "month", "city"]
        assert serialize_model(tb.train(sources, "y", **EXACT_FIT_PARAMS)) == serialize_model(trees)
        index = data.draw(st.integers(0, len(paths) - 1))
        for model in (trees, linear):
            expected = model.predict(root)
            np.testing.assert_array_equal(model.predict(sources), expected)
            scores = model.predict(draw_sources(paths[index].parent))
            np.testing.assert_array_equal(scores, expected[40 * index : 40 * index + 40])


def test_a_list_of_files_produces_the_model_of_the_table(device_type, sales, clusters):
    _, paths = sales
    table = pa.concat_tables(pq.ParquetFile(path).read() for path in paths)
    table = table.append_column("month", [np.repeat(["01", "02", "10"], 80)])
    table = table.append_column("city", [np.tile(np.repeat(["New York", "Oslo"], 40), 3)])
    for options in (EXACT_FIT_PARAMS, LINEAR_PARAMS):
        expected = serialize_model(tb.train(table, "y", device=device_type, **options))
        assert serialize_model(tb.train(paths, "y", device=device_type, **options)) == expected
    model = tb.train(paths, "y", client=clusters(2), device="cpu", **EXACT_FIT_PARAMS)
    assert serialize_model(model) == serialize_model(
        tb.train(table, "y", device="cpu", **EXACT_FIT_PARAMS)
    )


def test_constant_directories_are_not_default_features(sales):
    root, paths = sales
    for source in (root / "month=01", root / "month=01*", paths[:2]):
        assert tb.train(source, "y", **EXACT_FIT_PARAMS).features == ["x", "city"]
    assert tb.train(root.parents[1], "y", **EXACT_FIT_PARAMS).features == ["x", "month", "city"]
    assert tb.train(root, "y", features=["x", "exp"], **EXACT_FIT_PARAMS).features == ["x", "exp"]


def test_a_directory_outside_the_dataset_does_not_hide_a_stored_column(tmp_path):
    path = write_file(tmp_path / "seed=3" / "data" / "0.parquet", seed=np.arange(40))
    other = write_file(tmp_path / "other" / "0.parquet", 1.0, seed=np.arange(40))
    assert tb.train([path.parent, other], "y", **EXACT_FIT_PARAMS).features == ["x", "seed"]


def test_parent_of_a_link_is_that_of_its_target(sales, tmp_path):
    root, paths = sales
    (tmp_path / "link").symlink_to(root / "month=02")
    fragments = open_data_source(f"{tmp_path}/link/..").fragments
    assert [Path(fragment.name) for fragment in fragments] == paths


def test_a_partition_column_takes_the_type_of_a_frame_in_the_same_call(tmp_path):
    write_file(tmp_path / "month=01" / "0.parquet")
    frame = pd.DataFrame({"x": np.arange(40) % 2, "y": 5.0, "month": 10})
    model = tb.train([tmp_path, frame], "y", **EXACT_FIT_PARAMS)
    np.testing.assert_allclose(model.predict(frame.assign(month=1)), 0, atol=1e-3)
    np.testing.assert_allclose(model.predict(frame), 5, atol=1e-3)


@pytest.mark.parametrize(
    ("texts", "expected_type"),
    [
        (["1", "-10"], pa.int64()),
        (["1", str(2**63)], pa.uint64()),
        ([str(10**20), str(10**20 + 1)], pa.string()),
        (["1", "0.5", "1e-07", "1.0E10", "inf"], pa.float64()),
        (["0.1", "0.10000000000000000001"], pa.string()),
        (["1.50", "2.00"], pa.decimal128(15, 2)),
        (["1", "1.0"], pa.string()),
        (["1.1", "1.10"], pa.string()),
        (["1E3", "1000"], pa.string()),
        (["01", "10"], pa.string()),
        (["true", "False"], pa.bool_()),
        (["true", "True"], pa.string()),
        (["2024-01-31", "2024-02-01"], pa.date32()),
        (["2024-01-31", "2024-02-31"], pa.string()),
        (["2024-01-31 10:00:00", "2024-01-31 11:00:00.000000001"], pa.timestamp("ns")),
        (["2024-01-31 10:00:00Z", "2024-01-31 10:00:00+01"], pa.timestamp("us", "UTC")),
    ],
)
@pytest.mark.filterwarnings("ignore:Column .* is compared")
def test_the_type_is_inferred_over_all_sources_and_merges_nothing(tmp_path, texts, expected_type):
    paths = [write_file(tmp_path / f"key={text}" / "0", 1.5 * i) for i, text in enumerate(texts)]
    ((_, schema),) = open_data_source(paths).schemas
    assert schema.field("key").type == expected_type
    model = tb.train(paths, "y", **EXACT_FIT_PARAMS)
    for index, path in enumerate(paths):
        np.testing.assert_allclose(model.predict(path), 1.5 * index, atol=1e-3)


def write_with_pandas(frame, directory):
    frame.to_parquet(directory, partition_cols=["key"])


def write_with_pyarrow(frame, directory):
    pq.write_to_dataset(pa.table(frame).replace_schema_metadata(), directory, ["key"])


def write_with_polars(frame, directory):
    pytest.importorskip("polars").from_pandas(frame).write_parquet(directory, partition_by="key")


def write_with_duckdb(frame, directory):
    relation = pytest.importorskip("duckdb").connect().from_arrow(pa.table(frame))
    relation.write_parquet(str(directory), partition_by=["key"])


def write_with_dask(frame, directory):
    dd.from_pandas(frame, 1).to_parquet(directory, partition_on=["key"], write_index=False)


WRITERS = [write_with_pandas, write_with_pyarrow, write_with_polars]
WRITERS += [write_with_duckdb, write_with_dask]
INSTANTS = pd.to_datetime(["2024-01-01 00:00:00.0", "2024-01-01 10:00:00.5"])
KEYS = {
    "padded text": ["01", "10"],
    "integer text": ["1", "10"],
    "date text": ["2024-01-01", "2024-01-02"],
    "versions": ["1.1", "1.10"],
    "codes": ["1E3", "1000"],
    "integers": np.array([1, 10], np.int16),
    "integral floats": [1.0, 2.0],
    "float32": np.array([0.1, 0.2], np.float32),
    "decimals": [decimal.Decimal("1.10"), decimal.Decimal("2.00")],
    "booleans": [False, True],
    "dates": [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)],
    "timestamps": INSTANTS,
    "zoned timestamps": INSTANTS.tz_localize("Europe/Paris"),
}


def create_frame(name):
    indices = np.arange(80) // 40
    keys = pd.Series(KEYS[name]).take(indices).reset_index(drop=True)
    return pd.DataFrame({"x": np.arange(80) % 2, "key": keys, "y": 7.5 * indices})


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("name", KEYS)
def test_one_model_scores_the_directory_its_partitions_and_its_frames(tmp_path, name, write):
    write(frame := create_frame(name), directory := tmp_path / "data")
    sources = [directory, frame, *directory.iterdir()]
    # pandas cannot read a partition column that the files also store, or that has a time zone.
    if write is not write_with_polars and (write, name) != (write_with_pandas, "zoned timestamps"):
        sources.append(pd.read_parquet(directory))
    for training_data in (directory, frame):
        is_fraction_text = training_data is frame and name in ("versions", "codes")
        model = tb.train(
            training_data, "y", categorical=["key"] * is_fraction_text, **EXACT_FIT_PARAMS
        )
        for source in sources:
            assert model.evaluate(source, ["rmse"])["rmse"] < 0.01, source


@pytest.mark.parametrize("name", KEYS)
def test_keep_has_the_type_and_values_that_pandas_wrote(tmp_path, name):
    write_with_pandas(frame := create_frame(name), tmp_path / "data")
    model = tb.train(frame, "y", features=["x"], **EXACT_FIT_PARAMS)
    for index, partition in enumerate(sorted((tmp_path / "data").iterdir())):
        model.predict_to_parquet(partition, tmp_path / str(index), keep=["key", "y"])
        kept = pd.read_parquet(tmp_path / str(index))
        expected = frame.key[frame.y == kept.y[0]].reset_index(drop=True)
        pd.testing.assert_series_equal(kept.key, expected)


@pytest.mark.parametrize("text", ["01", "1.10", "1E3", "2024-01-31"])
def test_keep_preserves_the_text_of_a_directory_without_metadata(tmp_path, text):
    path = write_file(tmp_path / f"key={text}" / "0")
    tb.train(path, "y", **EXACT_FIT_PARAMS).predict_to_parquet(path, tmp_path / "out", keep="key")
    assert str(pq.read_table(tmp_path / "out")["key"][0].as_py()) == text


NOON = datetime.datetime(2024, 1, 1, 12)
STORED_COLUMNS = [
    ("01", pa.array([1, 1]), True),
    ("1.0", pa.array([1, 1], pa.int8()), True),
    ("1", pa.array([1.0, 1.0]), True),
    ("0.1", pa.array([0.1, 0.1], pa.float32()), True),
    ("True", pa.array([True, True]), True),
    ("1.5", pa.array([decimal.Decimal("1.50")] * 2), True),
    ("New+York", pa.array(["New York"] * 2).dictionary_encode(), True),
    ("2024-01-01 00:00:00", pa.array([NOON.date()] * 2), True),
    ("2024-01-01T12:00", pa.array([NOON] * 2, pa.timestamp("ns")), True),
    ("2024-01-01 21:00:00", pa.array([NOON] * 2, pa.timestamp("us", "Asia/Tokyo")), True),
    ("12:00:00", pa.array([NOON.time()] * 2), True),
    ("null", pa.array([None, None], pa.int64()), True),
    ("__HIVE_DEFAULT_PARTITION__", pa.array([None, np.nan]), True),
    ("__HIVE_DEFAULT_PARTITION__", pa.array([None, ""]), True),
    ("__HIVE_DEFAULT_PARTITION__", pa.array([None, 1]), False),
    ("1", pa.array([2, 2]), False),
    ("1", pa.array([1, 2]), False),
    ("1", pa.array([1, None]), False),
    ("1", pa.array([1, np.nan]), False),
    ("1", pa.array([[1], [1]]), False),
    ("1.5", pa.array([1, 1]), False),
    ("one", pa.array([1, 1]), False),
    ("1.1", pa.array(["1.10", "1.10"]), False),
    ("2024-01-01", pa.array([NOON] * 2), False),
    ("2024-01-01 12:00:00", pa.array([NOON.date()] * 2), False),
]


@pytest.mark.parametrize("write_statistics", [True, False])
@pytest.mark.parametrize(("text", "column", "is_equal"), STORED_COLUMNS)
def test_a_stored_column_must_equal_its_directory(
    tmp_path, text, column, is_equal, write_statistics
):
    (directory := tmp_path / f"key={text}").mkdir()
    table = pa.table({"key": column})
    pq.write_table(table, directory / "rows", write_statistics=write_statistics)
    if is_equal:
        assert open_data_source(tmp_path).row_count == 2
    else:
        with pytest.raises(tb.TallyboostError, match=r"'key' of .*rows has .* directory is named"):
            open_data_source(tmp_path)


def test_a_stored_partition_column_is_marked_and_the_pandas_metadata_is_kept(tmp_path):
    (tmp_path / "key=1.1").mkdir()
    pd.DataFrame({"key": ["1.1"], "x": [0]}).to_parquet(tmp_path / "key=1.1" / "0")
    ((_, schema),) = open_data_source(tmp_path).schemas
    assert schema.names == ["key", "x"] and schema.field("key").metadata == PARTITION_FIELD_METADATA
    assert [column["name"] for column in schema.pandas_metadata["columns"]] == ["key", "x"]


def test_footer_statistics_avoid_reading_the_column(tmp_path, monkeypatch):
    write_file(tmp_path / "day=1" / "0", day=[1] * 40, city=["Oslo"] * 40)
    write_file(tmp_path / "city=Oslo" / "0", day=[1] * 40, city=["Oslo"] * 40)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    assert open_data_source(tmp_path).row_count == 80
