"""Data on which a naive intercept, Newton step or binning would produce a wrong model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

import tallyboost as tb


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "count:poisson"},
        {"objective": "reg:gamma"},
        {"objective": "reg:tweedie"},
        {"objective": "binary:logistic"},
        {"objective": "reg:squarederror"},
        {"objective": "reg:absoluteerror"},
        {"objective": "binary:logistic", "learner": "linear"},
        {"objective": "reg:squarederror", "learner": "linear"},
    ],
)
def test_intercept_accounts_for_offset(device_type, options):
    random = np.random.default_rng(0)
    offset, name = random.uniform(5, 9, 20_000), options["objective"]
    labels = {
        "count:poisson": random.poisson(np.exp(offset - 8)),
        "reg:gamma": random.exponential(np.exp(offset - 8)),
        "reg:tweedie": random.poisson(np.exp(offset - 8)),
        "binary:logistic": random.random(20_000) < expit(offset - 8),
    }.get(name, offset - 8 + random.normal(size=20_000))
    rows = pd.DataFrame({"x": random.random(20_000), "offset": offset, "y": labels})
    rounds = {"epochs" if "learner" in options else "n_estimators": 0}
    model = tb.train(rows, "y", offset="offset", device=device_type, **rounds, **options)
    np.testing.assert_allclose(model.predict(rows, "margin") - offset, -8, atol=0.06)


@settings(max_examples=20)
@given(
    value=st.sampled_from([0, 3, 25]),
    dtype=st.sampled_from(["float32", "float64", "int64"]),
    fraction=st.sampled_from([0.02, 0.5, 0.9]),
    is_weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_frequent_value_has_dedicated_bin(device_type, value, dtype, fraction, is_weighted, seed):
    random = np.random.default_rng(seed)
    background = random.normal(5, 10, 20_000) * (1000 if dtype == "int64" else 1)
    x = np.where(random.random(20_000) < fraction, value, background).astype(dtype)
    rows = pd.DataFrame({"x": x, "y": x == value, "w": random.uniform(1, 2, 20_000)})
    options = {"features": "x", "weight": "w" if is_weighted else None, "learning_rate": 1}
    model = tb.train(rows, "y", n_estimators=4, device=device_type, **options)
    np.testing.assert_array_equal(model.predict(rows, "class"), rows.y)


@settings(max_examples=20)
@given(
    sentinels=st.sampled_from([[-9e5], [9e5], [-9e6, -9e5, 9e5, 9e6], [3e5]]),
    dtype=st.sampled_from(["float32", "float64", "int64"]),
    seed=st.integers(0, 99),
)
def test_rare_outlier_has_dedicated_bin(device_type, sentinels, dtype, seed):
    random = np.random.default_rng(seed)
    x = random.normal(0, 5000, 40_000) + 6e5 * (sentinels == [3e5]) * (random.random(40_000) < 0.3)
    rare = random.permutation(40_000)[: 4 * len(sentinels)]
    x[rare] = np.repeat(sentinels, 4)
    rows = pd.DataFrame({"x": x.astype(dtype), "y": np.zeros(40_000)})
    rows.loc[rare, "y"] = np.repeat(np.arange(len(sentinels)) + 1.5, 4)
    model = tb.train(rows, "y", n_estimators=12, learning_rate=1, reg_lambda=0, device=device_type)
    np.testing.assert_allclose(model.predict(rows), rows.y, atol=0.01)


@pytest.mark.parametrize(("alpha", "sign"), [(0.9, 1), (0.1, -1)])
def test_quantile_converges_over_a_region_of_zero_labels(device_type, alpha, sign):
    random = np.random.default_rng(0)
    hour, demand = random.uniform(0, 24, 3000), random.uniform(0.3, 1, 3000)
    opening = np.maximum(0, 1 - ((hour - 13) / 6) ** 2)
    sales = sign * 80 * opening * demand * random.uniform(0.8, 1, 3000)
    rows = pd.DataFrame({"hour": hour, "demand": demand, "noise": random.random(3000), "y": sales})
    model = tb.train(
        rows, "y", objective="reg:quantileerror", quantile_alpha=alpha, device=device_type
    )
    assert np.abs(model.predict(rows)[np.abs(hour - 13) > 7]).mean() < 0.3


@pytest.mark.parametrize("class_count", [2, 15])
@pytest.mark.parametrize("learning_rate", [0.1, 1.0])
def test_rare_classes_do_not_diverge_without_a_penalty(device_type, class_count, learning_rate):
    random = np.random.default_rng(0)
    y = np.minimum(random.geometric(0.997 if class_count == 2 else 0.4, 3000), class_count) - 1
    y[:class_count] = np.arange(class_count)
    x = random.normal(size=(class_count, 4))[y] + random.normal(size=(3000, 4))
    rows = pd.DataFrame(x, columns=list("abcd")).assign(y=y)
    options = {
        "reg_lambda": 0,
        "min_child_weight": 1e-3,
        "min_child_samples": 20,
        "device": device_type,
    }
    options |= {"objective": "multi:softprob" if class_count > 2 else "binary:logistic"}
    model = tb.train(rows, "y", valid=rows, n_estimators=15, learning_rate=learning_rate, **options)
    (losses,) = model.history["valid"].values()
    assert max(losses) == losses[0] > 1.5 * losses[-1]


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.1 + 0.2, 0.3]),
        np.array([0.3, np.float32(0.3)]),
        np.array([1e-9, 1e-9 * (1 + 1e-15)]),
        np.array([700.1, np.nextafter(np.float32(700.1), np.float32(0))], np.float32),
    ],
)
def test_linear_column_constant_up_to_rounding_has_zero_coefficient(device_type, values):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.random(2000), "tax": random.choice(values, 2000)})
    rows["y"] = 2 * rows.x + random.normal(0, 0.1, 2000)
    model = tb.train(rows, "y", learner="linear", l2=0, device=device_type)
    assert model.coefficients["tax"] == 0
    np.testing.assert_array_equal(model.predict(rows.assign(tax=5.0)), model.predict(rows))
    rows = rows.assign(tax=rows.index / 2000, y=rows.y + rows.index / 500)
    continued = tb.train(rows, "y", init_model=model, device=device_type)
    assert continued.coefficients["tax"] == pytest.approx(4, abs=0.05)


def test_linear_column_of_large_values_keeps_its_coefficient():
    seconds = np.random.default_rng(0).uniform(0, 50, 2000)
    model = tb.train(pd.DataFrame({"time": 1.7e9 + seconds, "y": seconds}), "y", learner="linear")
    assert model.coefficients["time"] == pytest.approx(1, abs=0.01)


def test_linear_integer_feature_accepts_fractions_and_infinity(device_type):
    beds = np.arange(900) % 5
    rows = pd.DataFrame({"beds": beds, "y": 10.0 * beds + 0.5})
    unseen = pd.DataFrame({"beds": [0.9, -0.25, 3.5], "y": [9.5, -2, 35.5]})
    model = tb.train(rows, "y", learner="linear", valid=unseen, device=device_type)
    for data in (unseen, unseen[["beds"]].to_numpy()):
        np.testing.assert_allclose(model.predict(data, device=device_type), unseen.y, atol=0.1)
    assert model.history["valid"]["rmse"][-1] < 0.1 and model.evaluate(unseen)["rmse"] < 0.1
    assert model.predict({"beds": 0.9})[0] == pytest.approx(9.5, abs=0.1)
    assert model.predict({"beds": np.inf}) == model.predict({"beds": None})


def test_areas_under_a_ranking_objective_are_means_over_queries(device_type):
    random = np.random.default_rng(0)
    query, x = np.arange(2000) // 8, random.normal(size=2000).round(1)
    rows = pd.DataFrame({"x": x, "q": query, "y": x + query % 3 + random.normal(size=2000) > 2})
    options = {"valid": rows, "eval_metric": ["auc", "aucpr"], "device": device_type}
    model = tb.train(rows, "y", group="q", n_estimators=3, **options)
    queries = [part for _, part in rows.assign(score=model.predict(rows)).groupby("q")]
    for name, area in (("auc", roc_auc_score), ("aucpr", average_precision_score)):
        expected = np.mean([area(part.y, part.score) for part in queries if part.y.nunique() == 2])
        assert model.history["valid"][name][-1] == pytest.approx(expected, rel=1e-6)
        assert model.evaluate(rows, name)[name] == pytest.approx(expected, rel=1e-6)
