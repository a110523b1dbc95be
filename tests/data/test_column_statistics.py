"""Checks and conversions that depend on all the values of a training column."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support import serialize_model, write_parquet_files
from value_support import LEARNER_PARAMS, make_dataset, predict_values, reload_model, train_model

import tallyboost as tb

FRACTION_ERROR = r"'x' contains numbers with fractions as text.*to_numeric.*categorical=\['x'\]"
DAYS = [datetime.date(2023, 1, 1) + datetime.timedelta(day) for day in range(300)]
CATEGORY_CASES = {
    "few padded": ([f"{n:02}" for n in range(12)], list(range(12))),
    "many padded": ([f"{n:03}" for n in range(300)], list(range(300))),
    "many unpadded": ([*map(str, range(-5, 300)), "other"], np.arange(-5.0, 300)),
    "many dates": (list(map(str, DAYS)), DAYS),
}


@pytest.mark.parametrize(
    "texts",
    [
        ["1.5", "2"],
        ["1e-3", "7", "NA", "", None],
        [" 2.5", "null", "nan", "-inf"],
        ["1,5", "2"],
        ["1,234.50", "$12"],
        ["1.234,50", "1 234,5"],
        ["12.5%", "?"],
    ],
)
def test_fractions_as_text_are_rejected_unless_declared(device_type, texts):
    table = make_dataset(texts)
    with pytest.raises(tb.TallyboostError, match=FRACTION_ERROR):
        train_model(table, device=device_type)
    model = train_model(table, categorical=["x"], device=device_type)
    assert model.fitted.schema.categorical_features == ("x",)


@pytest.mark.parametrize(
    "texts",
    [
        ["1", "02", "-3", "4.0", "1E3", "1,234", "NA"],
        ["1.2", "1.2.3"],
        ["A1.5", "1.5"],
        ["10.0.0.1", "10.100.100.100"],
        ["[18-25]", "[0, 10)"],
        [b"\xff1.5", b"2.5"],
    ],
)
def test_codes_as_text_are_categories(texts):
    model = train_model(make_dataset(texts))
    assert len(model.ensemble.encodings[0].categories) == len(texts)


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
def test_text_is_classified_over_the_entire_column(clusters, tmp_path, learner):
    rows = np.arange(40_000)
    texts = (rows % 500).astype(str).astype(object)
    texts[3] = "2.5"
    fractions = write_parquet_files(
        pa.table({"x": texts, "y": rows / 7}), tmp_path / "fractions", 4
    )
    texts[-3] = "B7"
    table = pa.table({"x": texts, "y": rows / 7})
    codes = write_parquet_files(table, tmp_path / "codes", 4)
    for client in (None, clusters(2)):
        with pytest.raises(tb.TallyboostError, match=FRACTION_ERROR):
            train_model(fractions, learner, client=client)
    expected = serialize_model(train_model(table, learner))
    assert serialize_model(train_model(codes, learner, client=clusters(2))) == expected


def test_only_inferred_training_text_is_checked(tmp_path):
    versions = make_dataset(["1.1", "1.10"])
    model = train_model(make_dataset(["1", "2"]), valid=versions)
    assert train_model(versions, init_model=model).ensemble.round_count == 2
    weighted = make_dataset(["1", "2", "2.5"], 1).append_column("w", [[1, 1, 0]])
    assert train_model(weighted, weight="w").ensemble.round_count == 1
    versions.to_pandas().to_parquet(tmp_path, partition_cols=["x"])
    for source in (tmp_path, pd.read_parquet(tmp_path)):
        assert sorted(train_model(source).ensemble.encodings[0].categories) == ["1.1", "1.10"]


@pytest.mark.parametrize("convert", [list, np.array])
def test_lists_that_dask_converted_to_text_are_rejected(convert):
    frame = pd.DataFrame({"x": [convert([0.5, -1e-9]), convert([2.0, np.nan])] * 9, "y": 1.0})
    lazy = dd.from_pandas(frame, npartitions=2)
    with pytest.raises(tb.TallyboostError, match=r"'x' contains lists .*convert-string"):
        train_model(lazy)
    with pytest.raises(tb.TallyboostError, match=r"'x' .* not lists.*convert-string"):
        train_model(frame.assign(y=[0.0, 1.0] * 9)).evaluate(lazy)


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
@pytest.mark.parametrize("case", CATEGORY_CASES)
def test_values_match_any_number_of_text_categories(device_type, tmp_path, case, learner):
    texts, values = CATEGORY_CASES[case]
    as_text, typed = make_dataset(texts[: len(values)], 5), make_dataset(values, 5)
    valid = {"text": as_text, "typed": typed}
    model = train_model(make_dataset(texts, 5), learner, valid=valid, device=device_type)
    assert model.history["text"] == model.history["typed"]
    for candidate in (model, reload_model(model, tmp_path)):
        assert_array_equal(candidate.predict(typed), candidate.predict(as_text))
    continued = [
        train_model(t, learner, init_model=model, device=device_type) for t in valid.values()
    ]
    assert serialize_model(continued[0]) == serialize_model(continued[1])


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
def test_integers_are_rejected_for_hashed_categories_of_mixed_padding(learner):
    model = train_model(make_dataset([*map(str, range(300)), "007"], 2), learner)
    with pytest.raises(tb.TallyboostError, match=r"'x' .* such as 7, but was text"):
        predict_values(model, [7, 8])


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
def test_numeric_feature_continues_as_a_number(learner):
    table = make_dataset([1, 2, 10])
    model = train_model(table, learner)
    sources = table, make_dataset(["01", "02", "10"]), table.to_pandas().astype({"x": "category"})
    assert len({serialize_model(train_model(s, learner, init_model=model)) for s in sources}) == 1


def test_rounding_finer_than_the_bins_is_accepted():
    instants = pa.array(10**18 + 500 * np.arange(2000), pa.timestamp("ns"))
    model = train_model(make_dataset(instants, 1))
    assert np.abs(predict_values(model, instants) - np.arange(2000)).max() < 10
