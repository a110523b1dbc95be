"""Prefetching, column matrices and batches of blocks do not change the values that are read."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_table, serialize_model

import tallyboost as tb
from tallyboost.data.categories import hash_column, to_categories
from tallyboost.data.schema import ColumnRoles
from tallyboost.devices.cpu.device import CpuDevice
from tallyboost.io import scanner
from tallyboost.io.encoder import BatchEncoder
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.reader import BlockReader
from tallyboost.io.scanner import PREFETCH_COUNT, prefetch_items
from tallyboost.io.schema_inference import infer_schema
from tallyboost.io.sharding import assign_shards
from tallyboost.io.source import open_data_source


@given(lengths=st.lists(st.integers(0, 8), max_size=12), max_bytes=st.integers(0, 9))
def test_prefetching_preserves_order_within_max_bytes(lengths, max_bytes):
    produced, consumed, lock = [], [], threading.Lock()

    def produce_items(index, length):
        for item in range(length):
            with lock:
                produced.append(item)
            yield index, item

    with CpuDevice() as device:
        producers = ((produce_items(*pair), 1) for pair in enumerate(lengths))
        for item in prefetch_items(device, producers, max_bytes):
            assert len(produced) - len(consumed) <= max(max_bytes * PREFETCH_COUNT, 1)
            consumed.append(item)
    assert consumed == [(n, item) for n, length in enumerate(lengths) for item in range(length)]


def test_the_error_names_the_first_invalid_file(tmp_path):
    for index in range(40):
        label = [1.0, np.nan if index in (17, 30) else 0.0]
        pq.write_table(pa.table({"x": [1, 2], "label": label}), tmp_path / f"{index:02d}.parquet")
    with pytest.raises(tb.TallyboostError, match=r"17\.parquet has a label that is null"):
        tb.train(tmp_path, "label")
    assert not [thread for thread in threading.enumerate() if "reader" in thread.name]


@pytest.mark.parametrize(
    ("prefetch_bytes", "blocks_per_batch"), [(1 << 30, 1), (0, 3), (1 << 30, 99)]
)
def test_keys_do_not_depend_on_prefetching_or_batching(
    device, monkeypatch, tmp_path, prefetch_bytes, blocks_per_batch
):
    monkeypatch.setattr(scanner, "TARGET_BATCH_BYTES", 1_600_000)
    random, row_count = np.random.default_rng(0), 30_011
    numbers, null_mask = random.integers(-99, 99, row_count), random.random(row_count) < 0.1
    columns = {
        f"{dtype}{nulls}": pa.array(
            abs(numbers) if "u" in dtype else numbers, mask=null_mask & nulls
        ).cast(dtype)
        for dtype in ("float32", "int8", "float64", "uint64", "int64", "bool", "string")
        for nulls in (False, True)
    }
    table = pa.table({**columns, "label": numbers})
    for index, subset in enumerate((table[:70], table[70:])):
        pq.write_table(subset, tmp_path / str(index), row_group_size=2500)
    dataset = open_data_source(tmp_path)
    schema = infer_schema(dataset, ColumnRoles("label"), None, (), ())
    (shard,) = assign_shards(dataset, 1, [None])
    reader = BlockReader(device, schema, prefetch_bytes=prefetch_bytes)
    blocks = list(reader.read_blocks(shard, blocks_per_batch=blocks_per_batch))
    assert len(blocks) == -(-shard.total_block_count // blocks_per_batch)
    for group, feature_indices in enumerate(schema.key_groups):
        keys = np.concatenate([device.to_host(block.keys[group]) for block in blocks], axis=1)
        for feature_keys, name in zip(
            keys, np.array(schema.numeric_features)[feature_indices], strict=True
        ):
            values = table[name].cast("float64").to_numpy()
            is_valid = ~np.isnan(values)
            assert (feature_keys[~is_valid] == np.iinfo(feature_keys.dtype).max).all()
            ranks = (
                np.unique(subset[is_valid], return_inverse=True)[1]
                for subset in (feature_keys, values)
            )
            np.testing.assert_array_equal(*ranks)
    category_keys = np.concatenate(
        [device.to_host(block.category_keys) for block in blocks], axis=1
    )
    np.testing.assert_array_equal(
        category_keys, [hash_column(table[name])[0] for name in schema.categorical_features]
    )


def test_unused_dictionary_entries_are_not_categories():
    encoded = pa.DictionaryArray.from_arrays([2, None, 0, 3, 2] * 9, ["a", "unused", "c", None])
    keys, distinct = hash_column(encoded)
    np.testing.assert_array_equal(keys, hash_column(pa.array(["c", None, "a", None, "c"] * 9))[0])
    assert sorted(to_categories(distinct)) == ["a", "c"]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "bool", "float16"])
def test_a_matrix_and_its_table_produce_the_same_model(device_type, device, order, dtype):
    frame = make_table(9000, 5).to_pandas()
    label = frame.pop("label")
    options = {"n_estimators": 3, "device": device_type, "exclude": ["f3"]}
    matrix = np.array(9 * frame.clip(lower=0), dtype, order=order)
    table = pa.table({**dict(zip(frame, matrix.T, strict=True)), "y": label})
    expected = serialize_model(tb.train(table, "y", objective="reg:squarederror", **options))
    for array in (matrix, device.xp.asarray(matrix)):
        estimator = tb.BoostedRegressor(**options).fit(array, label)
        assert serialize_model(estimator.model_) == expected


def test_split_rows_skips_an_empty_row_group(tmp_path):
    table = pa.table({"x": np.arange(200)})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for subset in (table[:100], table[:0], table[100:]):
            writer.write_table(subset)
    (fragment,), options = open_data_source(tmp_path).fragments, ScanOptions(["x"])
    batches = [
        batch
        for subset in fragment.split_rows(options, 30)
        for batch in subset.read_batches(options, 30)
    ]
    assert [x for batch in batches for x in batch["x"].to_pylist()] == list(range(200))


@pytest.mark.parametrize("max_blocks", [0.4, 1, 2, 3, 4])
def test_max_rows_preserves_the_boundaries_of_block_batches(max_blocks):
    """Query segments are indexed by batch of blocks, and a block is looked up in only one."""
    dataset = open_data_source(pa.table({"x": np.arange(40_000), "label": np.ones(40_000)}))
    schema = infer_schema(dataset, ColumnRoles("label"), None, (), ())
    (shard,) = assign_shards(dataset, 1, [None])
    with CpuDevice() as device:
        read_blocks = BlockReader(device, schema).read_blocks
        max_rows = int(max_blocks * shard.max_block_rows)
        first = {block.first_row for block in read_blocks(shard, blocks_per_batch=3)}
        assert first <= {block.first_row for block in read_blocks(shard, max_rows, 3)}


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_batch_of_distinct_text_retains_no_earlier_values(tmp_path, use_dictionary):
    table = pa.table({"text": [f"{row:0100d}" for row in range(50_000)]})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=use_dictionary)
    (fragment,) = open_data_source(tmp_path).fragments
    batches = fragment.read_batches(ScanOptions(["text"], text_columns=frozenset(["text"])), 5000)
    assert max(batch["text"].nbytes for batch in batches) < table.nbytes // 5


def test_small_files_with_varying_types_produce_the_model_of_one_table(device_type, tmp_path):
    table = make_table(9000, 4, task="ranking", missing=0.1)
    words = np.array([f"w{index}" for index in range(200)])[np.arange(9000) * 7 % 200]
    table = table.append_column("word", [words]).append_column("count", [np.arange(9000) % 9])
    for index in range(90):
        subset = table.slice(100 * index, 100)
        subset = subset.set_column(
            len(subset.schema) - 1, "count", subset["count"].cast("int8" if index % 7 else "int64")
        )
        encoded = subset["word"].dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        pq.write_table(
            subset.set_column(len(subset.schema) - 2, "word", encoded), tmp_path / f"{index:02d}"
        )
    options = {"group": "qid", "n_estimators": 3, "device": device_type}
    models = [tb.train(data, "label", **options) for data in (tmp_path, table)]
    assert serialize_model(models[0]) == serialize_model(models[1])


def test_long_text_is_read_in_shorter_batches(tmp_path):
    text = pa.array([f"{index:01000d}" for index in range(100_000)])
    pq.write_table(
        pa.table({"text": text, "y": np.arange(100_000) % 2}), tmp_path / "x", use_dictionary=False
    )
    dataset = open_data_source(tmp_path)
    schema = infer_schema(dataset, ColumnRoles("y"), None, (), ())
    with CpuDevice() as device:
        limits = scanner.ScanLimits(5000, 100_000, 0, 0)
        encoder = BatchEncoder(device, schema, False)
        batches = list(scanner.scan_fragments(device, encoder, dataset.fragments, limits))
    assert 1000 * max(batch.row_count for batch in batches) <= scanner.TARGET_BATCH_BYTES // 4


@pytest.mark.parametrize("length", [20, 2000])
@pytest.mark.parametrize("compliant", [False, True])  # lists' inner names differ among writers
def test_prefetch_bytes_scale_with_sparse_row_length(tmp_path, monkeypatch, length, compliant):
    row_count, requested_bytes = 1000, []
    offsets, ones = np.arange(row_count + 1) * length, np.ones(row_count * length, np.int32)
    lists = [pa.ListArray.from_arrays(offsets, ones)] * 3  # these compress to a few bytes
    table = pa.table([np.arange(row_count) % 2, *lists], ["y", "a.i", "a.v", "a"])
    pq.write_table(table, tmp_path / "x", row_group_size=300, use_compliant_nested_type=compliant)

    def record_prefetch(device, producers, max_bytes):
        producers = list(producers)
        requested_bytes.extend(nbytes for _, nbytes in producers)
        return prefetch_items(device, producers, max_bytes)

    monkeypatch.setattr(scanner, "prefetch_items", record_prefetch)
    options = {"sparse": ("a.i", "a.v"), "exclude": ["a"], "epochs": 1, "device": "cpu"}
    tb.train(tmp_path, "y", learner="linear", **options)
    decoded = 8 * row_count * length
    assert (
        requested_bytes
        and 2 * decoded <= min(requested_bytes) <= max(requested_bytes) <= 5 * decoded
    )


@pytest.mark.parametrize(
    ("column", "value", "options"),
    [
        ("y", None, {}),
        ("y", 7.0, {"objective": "binary:logistic"}),
        ("y", 0.5, {"objective": "multi:softprob"}),
        ("w", -1.0, {"weight": "w"}),
        ("q", None, {"group": "q"}),
    ],
)
def test_an_error_in_coalesced_files_names_the_invalid_file(tmp_path, column, value, options):
    for index in range(70):
        columns = {"x": [1.0, 2.0], "y": [0.0, 1.0], "w": [1.0, 1.0], "q": [1.0, 1.0]}
        columns[column][1] = value if index == 41 else columns[column][1]
        (directory := tmp_path / f"day={index:02d}").mkdir()
        pq.write_table(pa.table(columns), directory / "rows")
    with pytest.raises(tb.TallyboostError, match="day=41"):
        tb.train(tmp_path, "y", **options)


def test_coalesced_files_keep_partition_values_and_report_corruption(tmp_path):
    table = make_table(7000, 3).append_column("day", [np.repeat(np.arange(10, 80), 100)])
    pq.write_to_dataset(table, tmp_path, ["day"], basename_template="{i}", write_page_checksum=True)
    expected = serialize_model(tb.train(table, "label", n_estimators=3))
    assert serialize_model(tb.train(tmp_path, "label", n_estimators=3)) == expected
    data = bytearray((damaged := tmp_path / "day=41" / "0").read_bytes())
    data[100:108] = b"damaged!"
    damaged.write_bytes(data)
    with pytest.raises(tb.TallyboostError, match=r"Cannot read .*day=41"):
        tb.train(tmp_path, "label", device="cpu")
