"""Parquet as other tools write it, and values that do not fit a key."""

import datetime
import decimal
import functools
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb
from tallyboost.devices import open_device
from tallyboost.io.reader import BlockReader
from tallyboost.io.sharding import create_single_shard
from tallyboost.io.source import open_data_source

SMALL_PARAMS = {"n_estimators": 3, "max_depth": 5, "objective": "reg:squarederror"}
EXACT_FIT_PARAMS = {
    "n_estimators": 1,
    "learning_rate": 1,
    "reg_lambda": 0,
    "objective": "reg:squarederror",
}


@functools.cache
def create_orders():
    """Every column affects the label."""
    codes = np.random.default_rng(0).integers(0, 3, (9, 900))
    codes[8] = np.arange(900) // 300
    choices = {
        "count": pa.array([1, 2, None], pa.int32()),
        "ratio": pa.array([0.25, 0.5, None], pa.float32()),
        "paid": pa.array([True, False, None]),
        "price": pa.array([decimal.Decimal("9.99"), decimal.Decimal("10.01"), None]),
        "at": pa.array([10**15, 10**15 + 1, None], pa.timestamp("us", "UTC")),
        "born": pa.array([datetime.date(1969, 7, 20), datetime.date(2001, 1, 1), None]),
        "name": pa.array(["Zoë", "", None]),
        "vector": pa.array([[0.0, 1.0], [1.0, 0.0], None], pa.list_(pa.float32())),
        "city": pa.array(["A/B =50%", "São Paulo", None]),
    }
    columns = {name: v.take(c) for (name, v), c in zip(choices.items(), codes, strict=True)}
    return pa.table({**columns, "label": codes.sum(axis=0) * 1.5})


def write_like_spark(table, directory):
    options = {"use_deprecated_int96_timestamps": True, "store_decimal_as_integer": True}
    write_partitions(table, directory, "part-00000-1f.c000.snappy.parquet", **options)
    (directory / "_SUCCESS").touch()
    (directory / "._SUCCESS.crc").write_bytes(b"crc")
    pq.write_metadata(table.schema, directory / "_common_metadata")


def write_like_hive(table, directory):
    table = table.set_column(6, "name", table["name"].cast(pa.binary()))
    options = {"use_deprecated_int96_timestamps": True, "use_compliant_nested_type": False}
    write_partitions(table, directory, "000000_0", version="1.0", **options)
    (directory / "city=x_$folder$").touch()


def write_partitions(table, directory, name, **options):
    keys = ["A%2FB %3D50%25", "São Paulo", "__HIVE_DEFAULT_PARTITION__"]
    for index, key in enumerate(keys):
        (partition := directory / f"city={key}").mkdir(parents=True)
        rows = table.slice(300 * index, 300).drop_columns("city")
        pq.write_table(rows, partition / name, store_schema=False, **options)


def write_with_pandas(table, directory):
    frame = table.to_pandas().astype({"name": "category", "paid": "boolean", "count": "Int32"})
    frame.set_index(pd.Index(np.arange(900) ** 2, name="id")).to_parquet(
        directory, partition_cols=["city"]
    )


def write_with_dask(table, directory):
    frame = dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3)
    frame.to_parquet(directory, write_metadata_file=True)


def write_with_polars(table, directory):
    frame = pytest.importorskip("polars").from_arrow(table)
    frame.write_parquet(directory, partition_by="city")


def write_with_duckdb(table, directory):
    rows = pytest.importorskip("duckdb").connect().from_arrow(table)
    rows.write_parquet(str(directory), partition_by=["city"])


@pytest.mark.parametrize(
    "write",
    [
        write_like_spark,
        write_like_hive,
        write_with_pandas,
        write_with_dask,
        write_with_polars,
        write_with_duckdb,
    ],
)
def test_each_writer_produces_the_model_of_the_clean_table(device_type, tmp_path, write):
    table, options = create_orders(), {**SMALL_PARAMS, "device": device_type}
    write(table, tmp_path / "data")
    model, clean = (tb.train(data, "label", **options) for data in (tmp_path / "data", table))
    assert model.features == clean.features and serialize_model(model) == serialize_model(clean)
    np.testing.assert_array_equal(model.predict(tmp_path / "data"), clean.predict(table))


def test_a_null_partition_is_compatible_with_any_feature_type(tmp_path):
    write_like_spark(create_orders(), tmp_path)
    model = tb.train(tmp_path, "label", **SMALL_PARAMS)
    predictions = model.predict(tmp_path / "city=__HIVE_DEFAULT_PARTITION__")
    np.testing.assert_array_equal(predictions, model.predict(create_orders()[600:]))


def test_a_numeric_partition_value_of_a_text_feature_is_text(tmp_path):
    frame = pd.DataFrame({"zip": ["01234", "12345", "true"] * 99, "label": [0, 5.0, 9] * 99})
    frame.to_parquet(tmp_path, partition_cols=["zip"])
    model = tb.train(tmp_path, "label", **EXACT_FIT_PARAMS)
    for key, label in [("01234", 0), ("12345", 5), ("true", 9)]:
        np.testing.assert_allclose(model.predict(tmp_path / f"zip={key}"), label, atol=1e-3)


def test_extension_types_are_read_as_their_storage_type(device_type, tmp_path):
    labels = np.arange(300) % 3
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(3, dtype=np.float32))
    ids = pa.array([uuid.UUID(int=n).bytes for n in range(3)], pa.uuid())
    for index, column in enumerate([tensor, ids, pa.array(["1", "{}", "[]"], pa.json_())]):
        table = pa.table({"x": column.take(labels), "label": labels})
        model = tb.train(
            write_parquet_files(table, tmp_path / str(index)),
            "label",
            device=device_type,
            **EXACT_FIT_PARAMS,
        )
        np.testing.assert_allclose(model.predict(table), labels, atol=1e-3)


# The columns of Apache's parquet-testing files that contain structs, or lists of unequal lengths.
UNUSABLE = {
    "datapage_v2.snappy": ["e"],
    "list_columns": ["int64_list", "utf8_list"],
    "nested_lists.snappy": ["a"],
    "null_list": ["emptylist"],
    "nulls.snappy": ["b_struct"],
    "old_list_structure": ["a"],
}


def link_apache_files(public_data, directory):
    """Each file twice, under partition directories that label it, and its usable columns."""
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert paths
    for path in paths:
        for label in ("0.5", "2.5"):
            (partition := directory / path.stem / f"target={label}").mkdir(parents=True)
            (partition / path.name).symlink_to(path)
        unusable = UNUSABLE.get(path.stem, [])
        yield (
            path,
            directory / path.stem,
            [n for n in pq.read_schema(path).names if n not in unusable],
        )


@pytest.mark.filterwarnings("ignore:Column .* is compared")
def test_apache_files_train_on_their_usable_columns_and_name_the_rest(public_data, tmp_path):
    for path, data, usable in link_apache_files(public_data, tmp_path):
        for name in UNUSABLE.get(path.stem, []):
            with pytest.raises(tb.TallyboostError, match=f"'{name}' of .*{path.name}"):
                tb.train(data, "target", features=name, device="cpu", **SMALL_PARAMS)
        if usable:
            table = pq.read_table(path, columns=usable, coerce_int96_timestamp_unit="us")
            table = table.append_column("row", [np.arange(len(table)) * 1.5])
            model = tb.train(table, "row", device="cpu", **SMALL_PARAMS)
            np.testing.assert_array_equal(model.predict(path), model.predict(table), path.name)
            assert tb.train(data, "target", features=usable, **SMALL_PARAMS).features == usable


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Column .* is compared")
def test_cudf_and_pyarrow_read_apache_files_identically(public_data, tmp_path):
    pytest.importorskip("cudf")
    readers, differing = set(), []
    for path, data, usable in link_apache_files(public_data, tmp_path):
        if not usable:
            continue
        table = pq.read_table(path, columns=usable, coerce_int96_timestamp_unit="us")
        labelled = table.append_column("row", [np.arange(len(table)) * 1.5])
        model = tb.train(labelled, "row", device="cuda", **SMALL_PARAMS)
        try:
            half = table[: len(table) // 2]  # these rows' labels differ, so there are splits
            sources = [half.append_column("target", [np.full(len(half), 9.5)]), data]
            options = {"features": usable, **SMALL_PARAMS}
            gpu, cpu = (tb.train(sources, "target", device=d, **options) for d in ("cuda", "cpu"))
            readers.add(gpu.report["reader"])
            assert serialize_model(gpu) == serialize_model(cpu)
            for source in (path, table):
                np.testing.assert_array_equal(
                    model.predict(source, device="cuda"), model.predict(table)
                )
            assert read_keys("cuda", path, model) == read_keys("cpu", path, model)
        except (AssertionError, tb.TallyboostError) as error:
            differing.append((path.name, str(error)[:300]))
    assert "cudf" in readers and not differing, "\n".join(map(str, differing))


def read_keys(device_type, path, model):
    """The key of every value, since a small model may not distinguish wrong ones."""
    with open_device(device_type) as device:
        blocks = BlockReader(device, model.ensemble.input_schema).read_blocks(
            create_single_shard(open_data_source(path), 1)
        )
        return [device.to_host(m).tolist() for b in blocks for m in (*b.keys, b.category_keys)]


def create_decimals(texts, scale):
    return pa.array(map(decimal.Decimal, texts), pa.decimal128(38, scale))


def write_column_files(directory, columns):
    for index, column in enumerate(columns):
        labels = np.arange(200) % len(column)
        table = pa.table({"x": column.take(labels), "label": labels + len(column) * index})
        pq.write_table(table, directory / f"{index}.parquet")
    return directory


LOSSY = {
    "nanoseconds": [pa.array([10**18, 10**18 + 1], pa.timestamp("ns"))],
    "int64 and double": [pa.array([2**60, 2**60 + 1]), pa.array([0.5, 1.5])],
    "int64 and uint64": [pa.array([-1, 1]), pa.array([2**63, 2**63 + 1], pa.uint64())],
    "long decimals": [create_decimals([10**20, 10**20 + 1], 0)],
    "decimal64": [create_decimals([10**17, 10**17 + 1], 0).cast(pa.decimal64(18, 0))],
    "fine decimals": [create_decimals(["1.00000000000000001", "1.00000000000000002"], 18)],
}
LOSSLESS = {
    "integral microseconds": [pa.array([10**18, 10**18 + 1000], pa.timestamp("ns"))],
    "int64 and double": [pa.array([2**53 - 1, 2**53]), pa.array([0.5, 1.5])],
    "int64 and uint64": [pa.array([-1, 1]), pa.array([2, 3], pa.uint64())],
    "decimals": [create_decimals(["0.1", "0.333333333333333333"], 18)],
}


@pytest.mark.parametrize("name", LOSSY)
def test_merged_values_are_rejected_in_training(device_type, tmp_path, name):
    data = write_column_files(tmp_path, LOSSY[name])
    with pytest.raises(tb.TallyboostError, match=r"Column 'x' is compared .* merges"):
        tb.train(data, "label", device=device_type, **EXACT_FIT_PARAMS)


@pytest.mark.parametrize("name", LOSSLESS)
def test_representable_values_stay_distinct(device_type, tmp_path, name):
    data = write_column_files(tmp_path, LOSSLESS[name])
    labels = np.concatenate([pq.read_table(path)["label"] for path in sorted(data.iterdir())])
    model = tb.train(data, "label", device=device_type, **EXACT_FIT_PARAMS)
    np.testing.assert_allclose(model.predict(data), labels, atol=1e-3)


def test_merged_values_are_rejected_on_a_cluster(clusters, tmp_path):
    data = write_column_files(tmp_path, LOSSY["nanoseconds"])
    with pytest.raises(tb.TallyboostError, match="'x' is compared in microseconds"):
        tb.train(data, "label", client=clusters(2), device="cpu", **EXACT_FIT_PARAMS)


def test_a_large_dask_frame_is_computed_once_and_spilled(monkeypatch, tmp_path):
    monkeypatch.setattr("tallyboost.io.dask_dataframe.MAX_IN_MEMORY_BYTES", 1 << 19)
    allocated_bytes = []

    def create_partition(seed):
        allocated_bytes.append(pa.total_allocated_bytes())
        return make_table(10_000, seed=seed).to_pandas()

    frame = dd.from_delayed(
        [dask.delayed(create_partition)(seed) for seed in range(24)], meta=create_partition(0)[:0]
    )
    with dask.config.set({"temporary-directory": tmp_path, "num_workers": 2}):
        dataset = open_data_source(frame)
        assert sum(isinstance(fragment.frame, pa.Table) for fragment in dataset.fragments) == 1
        model = tb.train(frame, "label", **SMALL_PARAMS)
    assert (
        len(allocated_bytes) == 1 + 2 * 24 and max(allocated_bytes) - allocated_bytes[0] < 3 << 20
    )  # of 7.7 MB
    table = pa.concat_tables(make_table(10_000, seed=seed) for seed in range(24))
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **SMALL_PARAMS))
    assert not list(tmp_path.iterdir())
    with (
        dask.config.set({"temporary-directory": tmp_path / "absent"}),
        pytest.raises(tb.TallyboostError, match=r"absent.*temporary-directory"),
    ):
        tb.train(frame, "label")
