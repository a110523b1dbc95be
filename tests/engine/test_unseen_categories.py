"""Scores of categories, and of nulls, that training did not see."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from support import serialize_model

import tallyboost as tb

LEARNERS = {"trees": {"n_estimators": 60, "max_depth": 4}, "linear": {"learner": "linear"}}


def make_stores(category_count, seed, row_count=6000):
    """Sales of 50 on average, by store, with effects spread evenly from -30 to 30."""
    random = np.random.default_rng(seed)
    store, price = random.integers(0, category_count, row_count), random.normal(size=row_count)
    effects = random.permutation(np.linspace(-30, 30, category_count))
    sales = 50 + effects[store] + 2 * price + random.normal(size=row_count)
    return pd.DataFrame({"store": [f"s{index}" for index in store], "price": price, "y": sales})


@pytest.mark.parametrize("learner", LEARNERS)
@settings(max_examples=8)
@given(
    category_count=st.sampled_from([2, 3, 9, 16, 17, 60, 255, 256, 900]),
    has_nulls=st.booleans(),
    seed=st.integers(0, 99),
)
def test_unseen_category_scores_near_the_average(
    device_type, learner, category_count, has_nulls, seed
):
    rows = make_stores(category_count, seed)
    if has_nulls:  # nulls have a separate mean, which an unseen store must not get
        rows.loc[:119, ["store", "y"]] = None, 140.0
    model = tb.train(rows, "y", device=device_type, **LEARNERS[learner])
    unseen, null = (model.predict(rows[-300:].assign(store=value)) for value in ("new", None))
    assert unseen.mean() == pytest.approx(rows.y.mean(), abs=6)
    if has_nulls:
        assert null.mean() == pytest.approx(140, abs=6)
    else:
        np.testing.assert_array_equal(null, unseen)


@pytest.mark.parametrize("category_count", [5, 40, 400])
def test_null_and_unseen_categories_survive_saving(category_count, tmp_path):
    rows = make_stores(category_count, 0)
    rows.loc[:299, ["store", "y"]] = None, 140.0
    queries = pd.DataFrame({"store": ["s1", None, "new"], "price": 0.0})
    for options in LEARNERS.values():
        (model := tb.train(rows, "y", **options)).save(tmp_path / "model.json")
        loaded = tb.load(tmp_path / "model.json")
        np.testing.assert_array_equal(loaded.predict(queries), model.predict(queries))
        assert serialize_model(loaded) == serialize_model(model)


@pytest.mark.parametrize("direction", [1, -1])
def test_missing_values_follow_the_larger_child(device_type, direction):
    x = np.random.default_rng(0).random(4000)
    rows = pd.DataFrame({"x": direction * x, "y": 100.5 * (x > 0.9) + x})
    model = tb.train(rows, "y", n_estimators=30, device=device_type)
    for tree in model.ensemble.trees:
        left = tree.left[tree.left > 0]
        is_left_larger = tree.cover[left] > tree.cover[left + 1]
        np.testing.assert_array_equal(tree.missing_left[tree.left > 0], is_left_larger)
    assert model.predict({"x": None})[0] < 2


def make_sessions(session_count, session_rows):
    random = np.random.default_rng(1)
    session = np.repeat(np.arange(session_count), session_rows)
    intent = random.normal(size=session_count)
    clicked = intent + 0.6 * random.normal(size=session_count) > 0.8
    dwell = intent[session] + 0.8 * random.normal(size=len(session))
    ids = {"session": [f"s{n}" for n in session], "user": [f"u{n // 2}" for n in session]}
    return pd.DataFrame({"dwell": dwell, **ids, "y": clicked[session]})


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(("session_count", "session_rows"), [(1600, 12), (300, 60)])
@pytest.mark.parametrize("ids", [["session"], ["session", "user"]])
def test_session_id_does_not_harm_new_sessions(
    device_type, learner, session_count, session_rows, ids
):
    rows = make_sessions(session_count, session_rows)
    old, new = rows[: len(rows) * 3 // 4], rows[len(rows) * 3 // 4 :]
    known, training = old[::10], old.drop(old.index[::10])
    baseline, model = (
        tb.train(training, "y", features=features, learner=learner, device=device_type)
        for features in (["dwell"], ["dwell", *ids])
    )
    assert log_loss(new.y, model.predict(new)) < 1.15 * log_loss(new.y, baseline.predict(new))
    assert log_loss(known.y, model.predict(known)) < 0.5 * log_loss(
        known.y, baseline.predict(known)
    )


@pytest.mark.parametrize(
    ("rounds", "options"),
    [("n_estimators", {}), ("epochs", {"learner": "linear", "partitions": 4})],
)
def test_masked_rows_are_the_same_on_any_cluster_and_after_resuming(
    rounds, options, clusters, tmp_path
):
    rows, options = make_sessions(1000, 12), {rounds: 6, "device": "cpu", **options}
    tb.train(rows, "y", checkpoint=tmp_path, **options | {rounds: 3})
    cluster_options = {"client": clusters(2), "host_memory": "3MB"}
    expected = serialize_model(tb.train(rows, "y", **options))
    assert serialize_model(tb.train(rows, "y", **cluster_options, **options)) == expected
    resumed = tb.train(rows, "y", checkpoint=tmp_path, **cluster_options, **options)
    assert serialize_model(resumed) == expected


def test_new_document_is_rarely_ranked_first():
    random = np.random.default_rng(0)
    document, match = random.integers(0, 500, 12_000), random.normal(size=12_000)
    score = match + random.normal(size=500)[document] + random.normal(size=12_000)
    rows = pd.DataFrame({"query": np.arange(12_000) // 10, "match": match})
    rows = rows.assign(document=document.astype(str), y=np.digitize(score, [1, 2]))
    model, new = tb.train(rows[:8000], "y", group="query", n_estimators=60), rows[8000:].copy()
    new.loc[new.index[::10], "document"] = "new"
    assert (model.predict(new).reshape(-1, 10).argmax(axis=1) == 0).mean() < 0.12


def test_category_is_not_scored_like_a_far_more_frequent_one(device_type):
    index = np.arange(8000)
    is_dominant = index % 7 == 0
    town = np.where(is_dominant, "capital", (index % 400).astype(str))
    rows = pd.DataFrame({"town": town, "y": 0.5 + 9.0 * is_dominant})
    model = tb.train(rows, "y", n_estimators=3, learning_rate=1, device=device_type)
    np.testing.assert_allclose(model.predict(rows), rows.y, atol=1)
