"""Batches fit the budget, for any size of a row's text, sparse elements or outputs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb
from tallyboost.io.encoder import BatchEncoder
from tallyboost.io.row_size import measure_columns
from tallyboost.io.source import open_data_source
from tallyboost.predictor.linear_rows import LinearRowEncoder
from tallyboost.predictor.tree import TreePredictor

ROW_COUNT, TEXT_BYTES, CLASS_COUNT = 8000, 4000, 200
BUDGET_BYTES = 24_000_000
BUDGETS = {"host_memory": BUDGET_BYTES, "gpu_memory": BUDGET_BYTES}
BATCH_BYTES = BUDGET_BYTES // 4
BINARY_PARAMS = {"objective": "binary:logistic"}
LONG_TEXT = pa.array([f"{index % 5}" * TEXT_BYTES for index in range(ROW_COUNT)])
TEXT_TABLE = make_table(ROW_COUNT, 2).append_column("text", LONG_TEXT)


def record_calls(monkeypatch, owner, name, measure):
    """A list that receives `measure(first argument)` for each call of a method."""
    values, method = [], getattr(owner, name)

    def record_call(self, first, *others):
        values.append(measure(first))
        return method(self, first, *others)

    monkeypatch.setattr(owner, name, record_call)
    return values


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
    ids=["dictionary", "plain", "delta"],
)
@pytest.mark.parametrize("nested", [False, True])
def test_text_is_measured_as_decoded_in_any_encoding(tmp_path, options, nested):
    column = pa.array(["x" * TEXT_BYTES] * 1000)
    if nested:
        column = pa.ListArray.from_arrays(np.arange(1001), column)
    pq.write_table(pa.table({"text": column}), tmp_path / "data", **options)
    size = measure_columns(open_data_source(tmp_path).fragments, ["text"])["text"]
    assert TEXT_BYTES <= size.decoded_bytes < 1.1 * TEXT_BYTES


@pytest.mark.parametrize("source", ["file", "files", "table", "category"])
def test_long_text_in_only_the_last_rows_is_found(tmp_path, source):
    data = table = pa.table({"text": ["short"] * 38_000 + ["x" * TEXT_BYTES] * 2000})
    if source == "category":
        data = pd.DataFrame({"text": table["text"].to_pandas().astype("category")})
    elif source != "table":
        data = write_parquet_files(table, tmp_path / "data", 1 if source == "file" else 40)
    size = measure_columns(open_data_source(data).fragments, ["text"])["text"]
    assert TEXT_BYTES <= size.decoded_bytes < 1.1 * TEXT_BYTES


def test_long_text_is_decoded_and_kept_in_batches_that_fit(device_type, tmp_path, monkeypatch):
    data = write_parquet_files(TEXT_TABLE, tmp_path / "data", 1)
    options = {**BINARY_PARAMS, "n_estimators": 1, "device": device_type}
    expected = tb.train(data, "label", **options)
    numeric = tb.train(data, "label", exclude="text", **options)
    row_counts = record_calls(monkeypatch, BatchEncoder, "encode", len)
    model = tb.train(data, "label", **options, **BUDGETS)
    assert serialize_model(model) == serialize_model(expected)
    expected.evaluate(data, device=device_type, **BUDGETS)
    numeric.predict_to_parquet(
        data, tmp_path / "output", keep="text", device=device_type, **BUDGETS
    )
    assert max(row_counts) * TEXT_BYTES < BATCH_BYTES / 2
    assert pq.read_table(tmp_path / "output")["text"].equals(TEXT_TABLE["text"])


@pytest.mark.parametrize("grouped", [False, True])
def test_margins_of_many_classes_are_computed_in_batches_that_fit(
    device_type, monkeypatch, grouped
):
    table = make_table(ROW_COUNT, 2).set_column(2, "label", [np.arange(ROW_COUNT) % CLASS_COUNT])
    options = {"objective": "multi:softprob", "max_depth": 1, "device": device_type}
    if grouped:
        table = table.append_column("query", [np.arange(ROW_COUNT) % 997])
        options["group"] = "query"
    model = tb.train(table[:1000], "label", n_estimators=1, **options)
    options |= {"init_model": model, "n_estimators": 1}
    expected = (
        model.evaluate(table, device=device_type),
        serialize_model(tb.train(table, "label", **options)),
    )
    row_counts = record_calls(
        monkeypatch, TreePredictor, "predict_margins", lambda block: block.row_count
    )
    assert model.evaluate(table, device=device_type, **BUDGETS) == expected[0]
    assert serialize_model(tb.train(table, "label", **options, **BUDGETS)) == expected[1]
    assert max(row_counts) * 4 * CLASS_COUNT < BATCH_BYTES / 4


@pytest.mark.parametrize("output", ["value", "class", "leaf", "contributions"])
def test_wide_outputs_are_written_in_batches_that_fit(device_type, tmp_path, monkeypatch, output):
    table = make_table(2500, 2).set_column(2, "label", [np.arange(2500) % CLASS_COUNT])
    model = tb.train(table[:1000], "label", objective="multi:softprob", n_estimators=1, max_depth=1)
    expected = model.predict(table, output, device=device_type)
    row_counts = record_calls(monkeypatch, TreePredictor, "predict", lambda block: block.row_count)
    model.predict_to_parquet(table, tmp_path, output=output, device=device_type, **BUDGETS)
    assert max(row_counts) * max(expected[0].nbytes, 4 * CLASS_COUNT) < BATCH_BYTES / 4
    np.testing.assert_array_equal(pq.read_table(tmp_path)["prediction"].to_pylist(), expected)


@pytest.mark.parametrize("stored", [False, True])
def test_long_sparse_rows_are_scored_in_batches_that_fit(
    device_type, tmp_path, monkeypatch, stored
):
    offsets = np.cumsum([0, *[1] * 2000, *[300] * 4000], dtype=np.int32)
    columns = np.arange(offsets[-1], dtype=np.int32) % 301, np.ones(offsets[-1], np.float32)
    lists = [pa.ListArray.from_arrays(offsets, column) for column in columns]
    data = table = pa.table([*lists, np.arange(6000) % 2], ["indices", "values", "label"])
    if stored:
        data = write_parquet_files(table, tmp_path / "data", 1, row_group_size=2000)
    options = {
        "learner": "linear",
        "sparse": ("indices", "values"),
        "epochs": 1,
        "device": device_type,
    }
    model = tb.train(data, "label", **BINARY_PARAMS, **options)
    expected = model.evaluate(data, device=device_type)
    counts = record_calls(
        monkeypatch, LinearRowEncoder, "encode_block", lambda b: b.sparse and len(b.sparse.values)
    )
    assert model.evaluate(data, device=device_type, **BUDGETS) == expected
    model.predict_to_parquet(data, tmp_path / "output", device=device_type, **BUDGETS)
    assert 8 * max(filter(None, counts)) < BATCH_BYTES / 4
