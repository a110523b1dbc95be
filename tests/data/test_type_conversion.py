"""A column whose type differs from training's is converted by value, or rejected by name."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support import serialize_model, write_parquet_files
from value_support import (
    LEARNER_PARAMS,
    make_dataset,
    make_decimals,
    predict_values,
    reload_model,
    train_model,
)

import tallyboost as tb

DATES = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
PARSE_CASES = {
    "integers": ([1, 10, None], ["01", " 10", "NA"]),
    "large integers": ([2**62, 2**62 + 1, 3], [str(2**62), str(2**62 + 1), "3.0"]),
    "floats": ([0.001, 2.5, 1000.0], ["1e-3", "2.50", "1E3"]),
    "booleans": ([True, False, None], ["true", "False", ""]),
    "dates": (DATES, ["2024-01-01", "2024-01-02 00:00:00.000000", "2024-01-03T00:00"]),
    "offsets": (
        pa.array([0, 3600], pa.timestamp("s", "Asia/Tokyo")),
        ["1970-01-01 09:00:00+09:00", "1970-01-01T01:00:00Z"],
    ),
    "times": ([datetime.time(9, 30), datetime.time(9, 30, 0, 500)], ["09:30", "09:30:00.0005"]),
    "durations": (
        pa.array([-3600, 90000], pa.duration("s")),
        ["-1 days +23:00:00", "1 day, 1:00:00"],
    ),
}
MATCH_CASES = {
    "integers": (["-3", "7", "other"], [-3, 7]),
    "padded": (["01", "02", "10"], [1, 2, 10]),
    "floats": (["01", "2.50", "10.0"], [1.0, 2.5, 10.0]),
    "decimals": (["01", "2.5"], make_decimals([1, 2.5], 9, 3)),
    "booleans": (["True", "False"], [True, False]),
    "dates": ([str(date) for date in DATES], DATES),
    "midnights": ([str(date) for date in DATES], pa.array(DATES).cast(pa.timestamp("ns"))),
    "timestamps": ([f"{date} 00:00:00" for date in DATES], DATES),
}


def assert_same_scores(model, values, expected_values, directory, device_type):
    expected = predict_values(model, expected_values, device=device_type)
    assert len(set(expected.tolist())) == len(expected)
    values = pa.array(values)
    pq.write_table(pa.table({"x": values}), directory / "rows.parquet")
    assert_array_equal(model.predict(directory / "rows.parquet", device=device_type), expected)
    for column in (values, values.dictionary_encode()):
        assert_array_equal(predict_values(model, column, device=device_type), expected)
    assert_array_equal(model.predict({"x": values[0].as_py()}, device=device_type), expected[:1])
    assert_array_equal(
        model.predict(values[:1].to_pandas().to_frame("x"), device=device_type), expected[:1]
    )


@pytest.mark.parametrize("categorical", [(), ["x"]])
@pytest.mark.parametrize("case", PARSE_CASES)
def test_text_is_parsed_to_the_training_dtype(device_type, tmp_path, case, categorical):
    values, texts = PARSE_CASES[case]
    model = train_model(make_dataset(values), categorical=categorical)
    assert_same_scores(model, texts, values, tmp_path, device_type)


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
def test_text_is_parsed_in_validation_and_evaluation(learner):
    numbers, texts = make_dataset([1, 2, 10]), make_dataset(["01", "02", "10"])
    model = train_model(numbers, learner, valid={"numbers": numbers, "texts": texts})
    assert model.history["texts"] == model.history["numbers"]
    assert model.evaluate(texts) == model.evaluate(numbers)


@pytest.mark.parametrize(
    ("values", "invalid"), [([1, 2], "0x10"), ([1.5, 2], "1,5"), (DATES, "01/02/2024")]
)
def test_unparsable_text_names_column_file_and_value(tmp_path, values, invalid):
    model = train_model(make_dataset(values))
    texts = [str(values[0])] * 40
    texts[35] = invalid
    directory = write_parquet_files(pa.table({"x": texts}), tmp_path / "data", 40)
    with pytest.raises(tb.TallyboostError, match=f"'x' of .*part-035.* text '{invalid}'"):
        model.predict(directory)
    with pytest.raises(tb.TallyboostError, match=f"'x' .* text '{invalid}'"):
        model.predict({"x": invalid})


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
@pytest.mark.parametrize("case", MATCH_CASES)
def test_values_are_matched_to_text_categories(device_type, tmp_path, case, learner):
    texts, values = MATCH_CASES[case]
    model = reload_model(train_model(make_dataset(texts), learner, categorical=["x"]), tmp_path)
    assert_same_scores(model, values, texts[: len(values)], tmp_path, device_type)


@pytest.mark.parametrize(
    ("texts", "message"), [(["007", "7"], "'007' and '7' both equal"), (["a", "b"], "unknown")]
)
def test_integer_without_a_unique_category_is_rejected(tmp_path, texts, message):
    model = reload_model(train_model(make_dataset(texts)), tmp_path)
    with pytest.raises(tb.TallyboostError, match=f"'x' .* such as 7, but was text.*{message}"):
        predict_values(model, [7, 7])


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
@pytest.mark.parametrize(
    "values", [["a", "b", None], [*DATES, None], [1.5, 2.5, None], [[1.0, 2.0], [2.0, 0.0], None]]
)
def test_column_without_values_is_missing_in_any_type(device_type, tmp_path, values, learner):
    model = train_model(make_dataset(values), learner)
    expected = predict_values(model, pa.array(values)[-1:], device=device_type).repeat(3)
    columns = [pa.array([np.nan] * 3)]
    columns += [
        pa.nulls(3, column_type)
        for column_type in (pa.int32(), pa.string(), pa.timestamp("ns", "CET"))
    ]
    for column in columns:
        pq.write_table(pa.table({"x": column}), tmp_path / "rows.parquet")
        assert_array_equal(model.predict(tmp_path / "rows.parquet", device=device_type), expected)
    assert_array_equal(
        model.predict(pd.DataFrame({"x": [np.nan] * 3}), device=device_type), expected
    )
    assert_array_equal(model.predict({"x": np.nan}, device=device_type), expected[:1])


@pytest.mark.parametrize("values", [["a", "b"], DATES, [[1.0, 2.0], [2.0, 0.0]]])
def test_training_file_without_values_may_have_any_type(device_type, tmp_path, values):
    table = make_dataset(values)
    nans = pa.table({"x": [np.nan] * 30, "y": [9.0] * 30})
    nulls = nans.set_column(0, "x", pa.nulls(30, table["x"].type))
    for name, part in (("a", nans), ("b", table), ("c", nans)):
        pq.write_table(part, tmp_path / name)
    expected = serialize_model(train_model([nulls, table, nulls], device=device_type))
    assert serialize_model(train_model(tmp_path, device=device_type)) == expected
    assert serialize_model(train_model([nans, table, nans], device=device_type)) == expected


def test_dask_partition_without_values_may_have_any_type(clusters):
    parts = [pd.DataFrame({"x": [np.nan] * 30, "y": 9.0}), make_dataset(["a", "b"]).to_pandas()]
    frames = [dd.from_pandas(part, npartitions=1) for part in parts]
    expected = serialize_model(train_model(pd.concat(parts).astype({"x": "str"})))
    assert serialize_model(train_model(frames, client=clusters(2))) == expected


def test_naive_and_local_timestamps_do_not_mix(tmp_path):
    naive = pa.array([0, 7200], pa.timestamp("s"))
    utc, local = (naive.cast(pa.timestamp("s", zone)) for zone in ("UTC", "Asia/Tokyo"))
    model = reload_model(train_model(make_dataset(local)), tmp_path)
    assert_array_equal(predict_values(model, utc), predict_values(model, local))
    for data in (pa.table({"x": naive}), {"x": naive[0].as_py()}, {"x": "1970-01-01 09:00"}):
        with pytest.raises(tb.TallyboostError, match=r"'x' .* time zone.*tz_localize"):
            model.predict(data)
    with pytest.raises(tb.TallyboostError, match=r"'x' .* time zone.*tz_localize"):
        train_model([make_dataset(naive), make_dataset(local)])


def test_pandas_category_of_integers_is_categorical(device_type, tmp_path):
    table = make_dataset([5, 1, 9, 3])
    frame = table.to_pandas().astype({"x": "category"})
    frame.to_parquet(tmp_path / "rows.parquet")
    sources = [frame, tmp_path / "rows.parquet", dd.from_pandas(frame, npartitions=2)]
    if device_type == "cuda":
        sources.append(pytest.importorskip("cudf").from_pandas(frame))
    expected = train_model(table, categorical=["x"], device=device_type)
    for source in sources:
        model = train_model(source, device=device_type)
        assert model.fitted.schema.categorical_features == ("x",)
        assert_array_equal(model.predict(frame), expected.predict(table))


def test_pandas_category_is_categorical_on_a_cluster_and_in_an_estimator(clusters):
    frame = make_dataset([5, 1, 9, 3]).to_pandas().astype({"x": "category"})
    lazy = dd.from_pandas(frame, npartitions=2)
    assert train_model(lazy, client=clusters(2)).fitted.schema.categorical_features == ("x",)
    for source in (frame, lazy):
        estimator = tb.BoostedRegressor(n_estimators=1).fit(source[["x"]], source["y"])
        assert estimator.model_.fitted.schema.categorical_features == ("x",)


def test_ordered_category_and_arrow_dictionary_stay_numeric(tmp_path):
    table = make_dataset([1, 3, 5])
    frame = table.to_pandas().astype({"x": pd.CategoricalDtype([1, 3, 5], ordered=True)})
    frame.to_parquet(tmp_path / "rows.parquet")
    encoded = table.set_column(0, "x", table["x"].dictionary_encode())
    sources = table, frame, tmp_path / "rows.parquet", encoded
    models = {serialize_model(train_model(s, monotone_constraints={"x": 1})) for s in sources}
    assert len(models) == 1


def test_integer_column_names_are_matched_by_name():
    frame = pd.DataFrame({0: np.arange(60) % 3, 1: np.arange(60) % 2, "y": np.arange(60) % 6 * 1.0})
    model = train_model(frame)
    assert_array_equal(model.predict(frame[[1, 0]]), model.predict(frame))
    assert_array_equal(model.predict({1: 1, 0: 2}), model.predict(frame[5:6]))
