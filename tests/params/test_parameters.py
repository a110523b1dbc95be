"""Parameters that can have no effect, and those inherited from `init_model`."""

import numpy as np
import pandas as pd
import pytest

import tallyboost as tb

RANDOM = np.random.default_rng(0)
PRICE, SHELF, NOISE = RANDOM.random((3, 4000))
ROWS = pd.DataFrame({"price": PRICE, "shelf": SHELF, "y": 2 - PRICE + SHELF + 2 * NOISE})
RANKING_ROWS = ROWS.assign(y=ROWS.y.astype(int), query=np.arange(4000) // 10)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"quantile_alpha": 0.9}, "reg:quantileerror"),
        ({"quantile_alpha": 0.5}, "reg:quantileerror"),
        ({"huber_slope": 3, "objective": "reg:absoluteerror"}, "reg:pseudohubererror"),
        ({"tweedie_variance_power": 1.2, "objective": "count:poisson"}, "reg:tweedie"),
        ({"lambdarank_num_pair_per_sample": 8}, "ranking objective"),
        ({"lambdarank_norm": False}, "ranking objective"),
        ({"label_gain": [0, 1, 5]}, "ndcg"),
        ({"ndcg_exp_gain": False}, "ndcg"),
        ({"sampling_method": "gradient_based"}, "subsample"),
        ({"grow_policy": "lossguide"}, "max_leaves"),
        ({"top_k": 4}, "approximate"),
        ({"cat_smooth": 1}, "categorical"),
        ({"hash_bits": 10, "learner": "linear"}, "categorical"),
    ],
)
def test_parameter_without_effect_is_rejected(options, remedy):
    with pytest.raises(tb.TallyboostError, match=f"{next(iter(options))}=.* no effect .*{remedy}"):
        tb.train(ROWS, "y", **options)


@pytest.mark.parametrize(
    ("name", "value", "interval"),
    [
        ("quantile_alpha", 0, "above 0 and below 1"),
        ("quantile_alpha", 1, "above 0 and below 1"),
        ("tweedie_variance_power", 1, "above 1 and below 2"),
        ("tweedie_variance_power", 2, "above 1 and below 2"),
    ],
)
def test_endpoint_of_open_interval_is_rejected(name, value, interval):
    with pytest.raises(tb.TallyboostError, match=f"{name} must be {interval}, not {value}"):
        tb.train(ROWS, "y", **{name: value})


def test_option_of_a_metric_is_accepted():
    model = tb.train(ROWS, "y", valid=ROWS, quantile_alpha=0.9, eval_metric="quantile")
    errors = ROWS.y - model.predict(ROWS)
    expected = np.maximum(0.9 * errors, -0.1 * errors).mean()
    assert model.history["valid"]["quantile"][-1] == pytest.approx(expected, rel=1e-4)


def test_default_depth_does_not_cap_max_leaves():
    (tree,) = tb.train(
        ROWS, "y", n_estimators=1, max_leaves=200, grow_policy="lossguide"
    ).ensemble.trees
    assert (tree.left == 0).sum() == 200


@pytest.mark.parametrize(
    "options",
    [
        {"monotone_constraints": {"price": -1}, "learning_rate": 0.3, "n_estimators": 9},
        {"interaction_constraints": [["price"]], "max_depth": 2, "subsample": 0.5, "max_bin": 16},
        {"learner": "linear", "l1": 3.0, "l2": 20.0, "optimizer": "adam", "epochs": 3},
    ],
)
def test_parameters_are_inherited_from_init_model(options, tmp_path):
    first = tb.train(ROWS[:2000], "y", valid=ROWS, early_stopping_rounds=5, **options)
    first.save(tmp_path / "first.json")
    continued = tb.train(ROWS[2000:], "y", valid=ROWS, init_model=tmp_path / "first.json")
    assert continued.settings == first.settings
    changed = tb.train(ROWS[2000:], "y", init_model=first, random_state=7).settings
    assert changed == first.settings | {"random_state": 7, "early_stopping_rounds": None}


def test_continued_estimator_stays_monotone():
    features = ROWS[["price", "shelf"]]
    first = tb.BoostedRegressor(n_estimators=5, monotone_constraints=(-1, 0)).fit(features, ROWS.y)
    continued = tb.BoostedRegressor(n_estimators=40).fit(features, ROWS.y, init_model=first)
    assert (np.diff(continued.predict(features.assign(price=np.sort(PRICE), shelf=0.5))) <= 0).all()


def test_role_columns_are_inherited_from_init_model():
    rows = RANKING_ROWS.assign(w=NOISE / 4000, shown=np.arange(4000) % 10)
    roles = {"group": "query", "weight": "w", "position": "shown"}
    first, uninterrupted = (tb.train(rows, "y", n_estimators=count, **roles) for count in (3, 6))
    np.testing.assert_array_equal(
        tb.train(rows, "y", init_model=first).predict(rows), uninterrupted.predict(rows)
    )
    assert first.settings["reg_lambda"] < 1e-3
    assert tb.train(RANKING_ROWS, "y", init_model=first).settings["reg_lambda"] == 1


def test_new_column_is_named_in_a_warning(recwarn):
    first, rows = tb.train(ROWS, "y", n_estimators=2), ROWS.assign(promotion=NOISE)
    tb.train(rows, "y", init_model=first, exclude="promotion")
    assert not recwarn
    with pytest.warns(UserWarning, match="no feature 'promotion'"):
        tb.train(rows, "y", init_model=first)
