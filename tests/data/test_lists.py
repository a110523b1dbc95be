"""A column of equal-length lists trains the same model as one column per element."""

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, to_feature_matrix, write_parquet_files

import tallyboost as tb
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.source import open_data_source

FAST_PARAMS = {"n_estimators": 3, "max_depth": 3}
ROW_COUNT = 3000
BASE_TABLE = make_table(ROW_COUNT, missing=0.1)
NULL_MASK = (np.arange(ROW_COUNT) < 1100) | (
    np.arange(ROW_COUNT) % 7 == 0
)  # the first file has no list
VALUES = np.where(NULL_MASK[:, None], np.nan, to_feature_matrix(BASE_TABLE))
FLAT_TABLE = pa.table(
    {**{f"x[{n}]": v for n, v in enumerate(VALUES.T)}, "label": BASE_TABLE["label"]}
)


def make_list_table(list_type=None):
    rows = [None if is_null else row for is_null, row in zip(NULL_MASK, VALUES, strict=True)]
    column = pa.array(rows, list_type or pa.list_(pa.float32()), from_pandas=True)
    return pa.table({"x": column, "label": BASE_TABLE["label"]})


def train_serialized(data, **options):
    return serialize_model(tb.train(data, "label", **FAST_PARAMS, **options))


@pytest.mark.parametrize(
    "list_type",
    [pa.list_(pa.float32()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 6)],
    ids=["list", "large", "fixed"],
)
def test_list_column_trains_the_same_model_as_its_elements(
    device_type, tmp_path, monkeypatch, list_type
):
    monkeypatch.setattr("tallyboost.data.list_columns.MAX_LIST_BATCH_VALUES", 1000)
    table, model = (
        make_list_table(list_type),
        tb.train(FLAT_TABLE, "label", device=device_type, **FAST_PARAMS),
    )
    data = write_parquet_files(table, tmp_path / "data", row_group_size=700)
    for source in (table, data, table.to_pandas(), pytest.importorskip("polars").from_arrow(table)):
        assert train_serialized(source, device=device_type) == serialize_model(model)
        np.testing.assert_array_equal(
            model.predict(source, device=device_type), model.predict(FLAT_TABLE)
        )
    assert train_serialized(
        data, device=device_type, host_memory="3MB", gpu_memory="3MB"
    ) == serialize_model(model)
    np.testing.assert_array_equal(
        model.predict(table.slice(2001, 1)), model.predict(FLAT_TABLE)[2001]
    )


@pytest.mark.gpu
def test_lists_in_a_cudf_frame():
    frame = pytest.importorskip("cudf").DataFrame.from_arrow(make_list_table())
    assert train_serialized(frame, device="cuda") == train_serialized(FLAT_TABLE, device="cuda")


def test_lists_on_a_cluster(clusters, tmp_path):
    table, options = make_list_table(), {"client": clusters(2), "device": "cpu"}
    data = write_parquet_files(table, tmp_path / "data")
    model = tb.train(data, "label", **FAST_PARAMS, **options)
    assert serialize_model(model) == train_serialized(dd.read_parquet(data), **options)
    assert serialize_model(model) == train_serialized(FLAT_TABLE, device="cpu")
    assert model.evaluate(data, **options) == model.evaluate(FLAT_TABLE, device="cpu")
    model.predict_to_parquet(data, tmp_path / "out", keep="x", **options)
    written = pq.read_table(tmp_path / "out")
    assert written["x"].to_pylist() == table["x"].to_pylist()
    np.testing.assert_array_equal(written["prediction"], model.predict(FLAT_TABLE))


def test_parameters_name_the_entire_list_column():
    codes = [[n % 3, n % 5] for n in range(ROW_COUNT)]
    table = make_list_table().append_column("codes", [codes])
    assert (
        train_serialized(table, exclude="codes")
        == train_serialized(table, features="x")
        == train_serialized(FLAT_TABLE)
    )
    model = tb.train(table, "label", categorical="codes", **FAST_PARAMS)
    assert model.features[5:] == ["x[5]", "codes[0]", "codes[1]"]
    assert model.ensemble.schema.categorical_features == ("codes[0]", "codes[1]")
    assert len(tb.train(table, "label", init_model=model, **FAST_PARAMS).ensemble.trees) == 6
    for options in ({"exclude": "x[1]"}, {"features": "x[1]"}):
        with pytest.raises(tb.TallyboostError, match="a unit: specify 'x'"):
            train_serialized(table, **options)


def test_list_column_is_rejected_as_weight():
    for weight, message in [("x", "not single values"), ("x[0]", "is missing")]:
        with pytest.raises(tb.TallyboostError, match=message):
            train_serialized(make_list_table().append_column("other", FLAT_TABLE[0]), weight=weight)


def test_column_name_takes_precedence_over_element_name():
    table = FLAT_TABLE.append_column("x", [[[1, 2]] * ROW_COUNT])
    assert train_serialized(table, exclude="x") == train_serialized(FLAT_TABLE)
    assert tb.train(table, "label", features="x[3]", **FAST_PARAMS).features == ["x[3]"]
    with pytest.raises(tb.TallyboostError, match=r"column 'x' would be named 'x\[0\]'"):
        train_serialized(table)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0] * 6, [1.0] * 5, [1.0] * 7], "'x' of .*z.parquet has a list of length 5, not 6"),
        ([[1.0] * 7] * 3, "'x' of .*z.parquet has a list of length 7, not 6"),
        ([[1.0] * 6, [], None], "'x' of .*z.parquet has a list of length 0, not 6"),
        ([[[1.0]]] * 3, "'x' of .*z.parquet has type list.* cannot be used"),
        ([1.0] * 3, "'x' .*double.*(z.parquet|not lists)"),
    ],
)
def test_invalid_list_error_names_file_and_column(tmp_path, rows, message):
    data = write_parquet_files(make_list_table(), tmp_path / "data")
    model = tb.train(data, "label", **FAST_PARAMS)
    pq.write_table(pa.table({"x": rows, "label": [0, 1, 0]}), data / "z.parquet")
    for consume in (train_serialized, model.predict):
        with pytest.raises(tb.TallyboostError, match=message):
            consume(data)


def test_all_null_list_column_may_have_null_type(tmp_path):
    data = write_parquet_files(make_list_table(), tmp_path / "data")
    untyped = make_list_table().slice(0, 1000).set_column(0, "x", pa.nulls(1000))
    pq.write_table(untyped, data / "part-000.parquet")
    assert train_serialized(data) == train_serialized(FLAT_TABLE)


def test_reading_few_elements_bounds_memory(tmp_path):
    values = np.random.default_rng(0).random((50_000, 500), np.float32)  # 100 MB
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 500)})
    pq.write_table(table, tmp_path / "x", use_dictionary=False, compression="none")
    (fragment,), pool = open_data_source(tmp_path).fragments, pa.default_memory_pool()
    before, allocated, actual = pool.bytes_allocated(), [], []
    for batch in fragment.read_batches(ScanOptions(["x[7]", "x[499]"], {"x": 500}), 20_000):
        allocated.append(pool.bytes_allocated() - before)
        actual.append(batch["x[7]"].to_numpy())
    np.testing.assert_array_equal(np.concatenate(actual), values[:, 7])
    assert len(allocated) == 3 and max(allocated) < 16 << 20
