"""Equal values have one category key and one score in any type. Distinct values stay distinct."""

import json
from decimal import Decimal
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import serialize_model
from value_support import (
    LEARNER_PARAMS,
    make_dataset,
    make_decimals,
    predict_values,
    reload_model,
    train_model,
)

import tallyboost as tb
from tallyboost.data.categories import hash_column

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
VERSION_2_CATEGORICAL = ["long", "cents", "instant", "unsigned", "single"]
INTEGER_TYPES = [pa.int16(), pa.uint16(), pa.int64(), pa.uint64()]
FRACTION_TYPES = [pa.float32(), pa.float64(), pa.decimal32(9, 2), pa.decimal64(18, 5)]
FRACTION_TYPES += [pa.decimal128(38, 18), pa.decimal256(60, 30), pa.string()]
NUMBER_TYPES = [*INTEGER_TYPES, pa.decimal128(38, 0), *FRACTION_TYPES]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary()]
TIME_TYPES = [*map(pa.timestamp, ("s", "ms", "us", "ns")), pa.date32(), pa.string()]
COLUMN_TYPES = {
    "count": NUMBER_TYPES,
    "code": NUMBER_TYPES,
    "price": FRACTION_TYPES,
    "rate": FRACTION_TYPES,
    "day": TIME_TYPES,
    "holiday": TIME_TYPES,
    "town": TEXT_TYPES,
}


def compute_keys(column):
    return hash_column(column)[0].tolist()


@given(st.lists(st.integers(-(2**66), 2**66) | st.integers(2**63 - 3, 2**63 + 3), unique=True))
def test_integer_keys_depend_only_on_the_value(integers):
    integers = list({*integers, -(2**63), 2**63, 2**64 - 1, -1, 0, 10**19, 2**70})
    keys = dict(zip(integers, compute_keys(make_decimals(integers)), strict=True))
    assert len(set(keys.values())) == len(integers)
    signed, unsigned = (
        [n for n in integers if -(2**63) <= n < 2**63],
        [n for n in integers if 0 <= n < 2**64],
    )
    floats = [n for n in integers if float(n) == n]
    for subset, column in [
        (signed, pa.array(signed, pa.int64())),
        (signed, make_decimals(signed, 30, 2)),
        (unsigned, pa.array(unsigned, pa.uint64())),
        (floats, pa.array(map(float, floats), pa.float64())),
        (integers, make_decimals(integers, 60, 12)),
    ]:
        assert compute_keys(column) == [keys[n] for n in subset]


@given(st.sets(st.integers(-999_999, 999_999), min_size=1), st.integers(0, 12))
def test_fraction_keys_depend_only_on_the_value(mantissas, scale):
    decimals = [Decimal(mantissa).scaleb(-scale) for mantissa in mantissas]
    floats = np.array(decimals, np.float64)
    expected = compute_keys(pa.array(floats))
    assert len(set(expected)) == len(decimals)
    float32_values = floats.astype(np.float32)
    columns = [pa.array(float32_values), pa.array(float32_values.astype(np.float64))]
    for column in (*columns, make_decimals(decimals, 18, scale), make_decimals(decimals, 38, 20)):
        assert compute_keys(column) == expected


DISTINCT_VALUES = {
    "long fractions": make_decimals(
        ["0.1", "0.10000000000000000001", "0.10000000000000000002"], 38, 20
    ),
    "long integers": make_decimals([10**30, 10**30 + 1, 7]),
    "nanoseconds": pa.array([10**18, 10**18 + 1, 10**18 + 2], pa.timestamp("ns")),
    "unsigned": pa.array([2**63, 2**64 - 1, 2**64 - 2], pa.uint64()),
    "quarters": pa.array([2000000.2, 2000000.25, np.inf]),
}


@pytest.mark.parametrize("case", DISTINCT_VALUES)
def test_distinct_values_are_distinct_categories_and_queries(device_type, tmp_path, case):
    values, table = DISTINCT_VALUES[case], make_dataset(DISTINCT_VALUES[case])
    model = reload_model(train_model(table, categorical=["x"], device=device_type), tmp_path)
    assert_allclose(predict_values(model, values), [0, 1, 2], atol=1e-3)
    assert_allclose([model.predict({"x": v})[0] for v in values.to_pylist()], [0, 1, 2], atol=1e-3)
    assert train_model(table.append_column("f", table["y"]), group="x").report["queries"] == 3


def test_files_of_mixed_types_share_categories_and_queries(device_type, tmp_path):
    columns = [make_decimals([7, 8]), make_decimals([7, 8], 10, 2), [7, 8], [7.0, 8.0]]
    for index, column in enumerate(columns):
        table = make_dataset(column)
        pq.write_table(table.append_column("f", table["y"]), tmp_path / f"{index}.parquet")
    model = train_model(tmp_path, categorical=["x"], device=device_type)
    assert sorted(model.ensemble.encodings[0].categories) == [7, 8]
    assert train_model(tmp_path, group="x", device=device_type).report["queries"] == 2


def test_decimals_are_compared_as_the_nearest_floats():
    decimals = [Decimal(123456700 + cents) / 100 for cents in range(100)]
    columns = make_decimals(decimals, 12, 2), pa.array(map(float, decimals))
    for training_column in columns:
        model = train_model(make_dataset(training_column))
        for column in columns:
            assert_allclose(predict_values(model, column), np.arange(100), atol=0.05)
    integers = [2**62, 2**62 + 1]
    model = train_model(make_dataset(integers))
    assert_allclose(predict_values(model, make_decimals(integers)), [0, 1], atol=1e-3)


def make_typed_table(types, encoded=()):
    """Return fixed rows, with columns cast to `types`, and dictionary-encoded if in `encoded`."""
    rng = np.random.default_rng(5)
    codes = dict(zip(COLUMN_TYPES, rng.integers(0, 12, (len(COLUMN_TYPES), 400)), strict=True))
    texts = {name: codes[name].astype(str) for name in ("count", "code")}
    texts |= {name: [f"{code * 0.35:.2f}" for code in codes[name]] for name in ("price", "rate")}
    texts |= {
        name: [f"2024-03-{code + 1:02}" for code in codes[name]] for name in ("day", "holiday")
    }
    texts["town"] = [f"Bjørn {code}" for code in codes["town"]]
    columns = {name: pa.array(texts[name]).cast(column_type) for name, column_type in types.items()}
    for name in encoded:
        columns[name] = pa.DictionaryArray.from_arrays(np.arange(400), columns[name])
    return pa.table(columns | {"y": sum(np.sin(code) for code in codes.values())})


@cache
def train_typed_model(learner, type_index):
    types = {
        name: options[:-1][type_index % (len(options) - 1)]
        for name, options in COLUMN_TYPES.items()
    }
    table = make_typed_table(types)
    model = train_model(table, learner, categorical=["code", "rate", "holiday"])
    return model, model.predict(table)


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
@given(
    type_index=st.sampled_from([0, 3, 4, 9]),
    types=st.fixed_dictionaries(
        {name: st.sampled_from(options) for name, options in COLUMN_TYPES.items()}
    ),
    encoded=st.sets(st.sampled_from(list(COLUMN_TYPES))),
    order=st.permutations(list(COLUMN_TYPES)),
)
def test_scores_ignore_types_encodings_and_column_order(learner, type_index, types, encoded, order):
    model, expected = train_typed_model(learner, type_index)
    table = make_typed_table(types, encoded).select(order)
    tolerance = 1e-5 if learner == "linear" else 0  # float32 rounds the price
    assert_allclose(model.predict(table), expected, rtol=0, atol=tolerance)
    assert_allclose(model.predict(table[:1].to_pylist()[0]), expected[:1], rtol=0, atol=tolerance)
    assert_allclose(expected, train_typed_model(learner, 0)[1], rtol=0, atol=1e-4)


def make_version_2_table():
    """The training data of the key-version-1 models, which release 0.4.1 saved."""
    rows = np.arange(1800)
    long_codes, cent_codes, instant_codes = rows % 300, rows % 7, rows * 7 % 290
    columns = {
        "long": make_decimals([10**25 + int(code) for code in long_codes]),
        "cents": make_decimals(cent_codes / 4, 9, 2),
        "instant": pa.array(10**18 + 1001 * instant_codes + 1, pa.timestamp("ns")),
        "unsigned": pa.array((rows % 5).astype(np.uint64) + np.uint64(2**63)),
        "single": (rows % 11 / 10).astype(np.float32),
        "amount": make_decimals([Decimal(123456700 + int(row) % 13) / 100 for row in rows], 12, 2),
    }
    labels = (
        long_codes % 3
        + cent_codes % 2
        + instant_codes % 4
        + rows % 5 % 2
        + rows % 11 % 3
        + rows % 13 / 3
    )
    return pa.table(columns | {"y": labels})


@pytest.mark.parametrize("learner", LEARNER_PARAMS)
def test_models_with_version_1_keys_keep_their_predictions(device_type, tmp_path, learner):
    expected = json.loads((MODEL_DIRECTORY / "key-version-1-predictions.json").read_text())[learner]
    model, table = (
        tb.load(MODEL_DIRECTORY / f"key-version-1-{learner}.json"),
        make_version_2_table(),
    )
    for candidate in (model, reload_model(model, tmp_path)):
        assert_allclose(
            candidate.predict(table[:40], device=device_type), expected, rtol=0, atol=1e-5
        )
        rows = [candidate.predict(row)[0] for row in table[:10].to_pylist()]
        assert_allclose(rows, expected[:10], rtol=0, atol=1e-5)
    continued = train_model(table, learner, init_model=model, device=device_type)
    features = json.loads(serialize_model(continued))["features"]
    assert all(entry.keys() == {"name", "kind"} for entry in features)


def test_one_row_frame_matches_float32_and_nanosecond_categories():
    for values in (pa.array([0.1, 0.7], pa.float32()), DISTINCT_VALUES["nanoseconds"]):
        model = train_model(make_dataset(values), categorical=["x"])
        frame = pd.DataFrame({"x": values.to_pandas(), "note": "text"})
        assert_array_equal(model.predict(frame[1:2]), model.predict(frame)[1:2])
