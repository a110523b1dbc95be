"""Rows of weight 0, and the scale of weights and hessians."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import serialize_model

import tallyboost as tb

TASKS = {
    "regression": {"objective": "reg:squarederror"},
    "quantile": {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
    "poisson": {"objective": "count:poisson", "offset": "exposure"},
    "binary": {},
    "classes": {},
    "ranking": {"group": "query", "eval_metric": ["ndcg@3", "auc", "pre@4"]},
    "sampled pairs": {"group": "query", "lambdarank_pair_method": "mean"},
    "linear regression": {"learner": "linear", "objective": "reg:squarederror"},
    "linear binary": {"learner": "linear", "sparse": ("words", "counts")},
}


def make_rows(task, seed, row_count=1500):
    random = np.random.default_rng(seed)
    x, town = random.integers(0, 50, row_count), random.integers(0, 30, row_count)
    relevance = np.digitize(x / 10 + town % 3 + random.normal(size=row_count), [3, 4.5])
    labels = {"binary": (relevance > 0) * 1, "classes": np.array(["a", "b", "c"])[relevance]}
    columns = {
        "x": x / 2,
        "size": (x % 4).astype(str),
        "town": town.astype(str),
        "query": np.arange(row_count) // 10,
        "exposure": random.random(row_count),
        "words": [[index % 7, 9] for index in x],
        "counts": [[2.0, 1.0]] * row_count,
        "w": random.integers(1, 4, row_count).astype(float),
        "y": labels.get(task.split()[-1], relevance),
    }
    return pd.DataFrame(columns)


def make_zero_weight_rows(rows, seed):
    """Rows of weight 0 with the queries of `rows`, whose other values no real row has."""
    random, count = np.random.default_rng(seed), len(rows)
    values = random.choice([np.nan, -1e30, 77.5, np.inf], (3, count))
    names = [None if index % 9 == 0 else f"ignored {seed} {index}" for index in range(count)]
    labels = names if pd.api.types.is_string_dtype(rows.y) else values[1]
    sparse = {"words": [[100 + seed, 9]] * count, "counts": [[1e6, 1e9 + seed]] * count}
    return rows.assign(
        x=values[0], size=names, town=names, exposure=values[2], w=0.0, y=labels, **sparse
    )


def train_task(rows, task, **options):
    rounds = {"epochs": 6} if "linear" in task else {"n_estimators": 6}
    features = {"features": ["x", "size", "town"], "weight": "w"}
    return tb.train(rows, "y", valid=rows, **features, **rounds, **TASKS[task], **options)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=2)
@given(seed=st.integers(0, 99))
def test_rows_of_weight_zero_change_nothing(device_type, task, seed):
    rows = make_rows(task, seed)
    first, second = (
        train_task(
            pd.concat([rows, make_zero_weight_rows(rows[:400], seed + step)]),
            task,
            device=device_type,
        )
        for step in (1, 2)
    )
    assert serialize_model(first) == serialize_model(second)
    expected = train_task(rows, task, device=device_type)
    if "linear" in task:  # whose schedule depends on the count of rows
        assert first.coefficients.keys() == expected.coefficients.keys()
        np.testing.assert_allclose(first.predict(rows), expected.predict(rows), atol=0.05)
    else:
        assert serialize_model(first) == serialize_model(expected)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("factor", [2.0**-14, 2.0**20])
def test_scale_of_weights_changes_no_score(task, factor):
    rows = make_rows(task, 0)
    expected, scaled = (train_task(rows.assign(w=rows.w * f), task) for f in (1, factor))
    np.testing.assert_allclose(scaled.predict(rows), expected.predict(rows), atol=1e-5)


def test_explicit_penalties_are_not_scaled_and_settings_reproduce_the_model():
    rows = make_rows("regression", 0).assign(w=1 / 1024)
    model = train_task(rows, "regression", reg_lambda=1.0)
    assert (model.settings["reg_lambda"], model.settings["min_child_weight"]) == (1, 1 / 1024)
    roles = {"features": model.features, "weight": "w", "valid": rows, **TASKS["regression"]}
    assert serialize_model(tb.train(rows, "y", **roles, **model.settings)) == serialize_model(model)


@pytest.mark.parametrize("objective", ["count:poisson", "reg:tweedie", "reg:logistic"])
def test_small_rates_are_fitted(device_type, objective):
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    rows = pd.DataFrame({"x": x, "y": 3e-8 * np.exp(x)})
    model = tb.train(rows, "y", objective=objective, n_estimators=80, device=device_type)
    np.testing.assert_allclose(model.predict(rows), rows.y, rtol=0.05)


def test_rare_counts_keep_the_default_penalties():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.random(5000), "y": random.poisson(0.01, 5000)})
    model = tb.train(rows, "y", objective="count:poisson", n_estimators=1)
    assert model.settings["reg_lambda"] == 1


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({}, {"min_child_weight": 500}, "hessians sum to 200.*min_child_weight=500"),
        ({}, {"min_child_samples": 150}, "200 rows.*min_child_samples=150"),
        ({}, {"gamma": 1e9}, "gamma=1000000000"),
        ({"x": 1.0}, {}, "every feature has a single value"),
        ({"y": 2.5}, {}, "label is constant"),
        ({"q": np.arange(200), "y": 1}, {"group": "q"}, "no query has two rows"),
    ],
)
def test_model_without_splits_warns_with_the_cause(columns, options, cause):
    rows = pd.DataFrame({"x": np.arange(200.0), "y": np.arange(200) / 3}).assign(**columns)
    with pytest.warns(UserWarning, match=f"No tree has a split.*{cause}"):
        tb.train(rows, "y", n_estimators=2, **options)


def test_classifier_ignores_a_class_of_weight_zero():
    x = np.arange(300.0)[:, None]
    y = np.repeat(["a", "b", "c"], 100)
    fitted = tb.BoostedClassifier(n_estimators=5).fit(x, y, sample_weight=1.0 * (y != "a"))
    assert list(fitted.classes_) == ["b", "c"] and list(fitted.predict(x[[150, 250]])) == ["b", "c"]


@pytest.mark.parametrize("learner", ["trees", "linear"])
def test_continued_model_rescales_default_penalties_only_for_other_units(learner):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    rows = pd.DataFrame({"x": x, "y": x + 0.3 * noise})
    model = tb.train(rows.assign(y=-rows.y, w=1e5), "y", weight="w", learner=learner)
    assert tb.train(rows.assign(w=2e5), "y", init_model=model).settings == model.settings
    continued = tb.train(rows.assign(w=1.0), "y", init_model=model)
    assert continued.evaluate(rows.assign(w=1.0))["rmse"] < 0.31
