"""The documented behavior of the tree learner's parameters, through the public API."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_full_table, make_table, serialize_model

import tallyboost as tb

RANDOM = np.random.default_rng(0)
TABLE = make_table(8000, 10, "regression")


def replace_labels(table, labels):
    return table.set_column(table.column_names.index("label"), "label", [labels])


def get_path_features(tree, node=0, ancestors=frozenset()):
    if not tree.left[node]:
        return [ancestors]
    features = ancestors | {int(tree.feature[node])}
    return get_path_features(tree, tree.left[node], features) + get_path_features(
        tree, tree.left[node] + 1, features
    )


@pytest.mark.parametrize(
    ("names", "objective"),
    [
        ([False, True], "binary:logistic"),
        ([-1, 1], "binary:logistic"),
        (["nej", "på"], "binary:logistic"),
        ([1, 2, 3, 4, 5, 6, 7], "multi:softprob"),
        (["a", "b", "c"], "multi:softprob"),
    ],
)
def test_class_labels_need_no_encoding(device_type, tmp_path, names, objective):
    cuts = np.quantile(TABLE["f0"], np.arange(1, len(names)) / len(names))
    labels = np.array(names)[np.digitize(TABLE["f0"], cuts)]
    table = replace_labels(TABLE, labels)
    options = {"nej": {"positive_class": "på"}, 1: {"objective": objective}}.get(names[0], {})
    tb.train(table, "label", n_estimators=20, device=device_type, **options).save(
        tmp_path / "model.json"
    )
    model = tb.load(tmp_path / "model.json")
    assert (model.objective, model.classes) == (objective, names)
    assert np.mean(model.predict(table, "class", device=device_type) == labels) > 0.98
    probabilities = model.predict(table)
    assert probabilities.shape == ((8000,) if len(names) == 2 else (8000, len(names)))
    assert len(names) == 2 or np.allclose(probabilities.sum(axis=1), 1, atol=1e-5)


def test_numeric_targets_are_not_inferred_as_classes():
    for labels in (np.arange(8000) % 5 + 0.5, np.arange(8000) % 100 + 18):
        assert tb.train(replace_labels(TABLE, labels), "label", n_estimators=1).classes is None


@settings(max_examples=12)
@given(
    objective=st.sampled_from(["reg:squarederror", "reg:absoluteerror"]),
    sign=st.sampled_from([1, -1]),
    extra_options=st.sampled_from(
        [{}, {"max_leaves": 20, "grow_policy": "lossguide", "reg_alpha": 2}]
    ),
)
def test_monotone_models_are_monotone(device_type, objective, sign, extra_options):
    table = replace_labels(
        TABLE, sign * np.sin(3 * np.array(TABLE["f1"])) + TABLE["label"].to_numpy()
    )
    options = {"objective": objective, "n_estimators": 20, "device": device_type, **extra_options}
    model = tb.train(table, "label", monotone_constraints={"f1": sign}, **options)
    rows = table.slice(0, 60).to_pandas()
    sweep = rows.loc[rows.index.repeat(100)].assign(f1=np.tile(np.linspace(-3, 3, 100), 60))
    steps = sign * np.diff(model.predict(sweep).reshape(60, 100))
    assert steps.min() >= 0 < steps.max()


def test_each_path_uses_one_interaction_group(device_type):
    groups = [["f0", "f1"], ["f1", "f2", "f3"]]
    model = tb.train(
        TABLE, "label", interaction_constraints=groups, n_estimators=30, device=device_type
    )
    paths = {path for tree in model.ensemble.trees for path in get_path_features(tree)}
    assert {0, 1} in paths and any(path >= {1, 2} for path in paths)
    assert all(len(path) == 1 or path <= {0, 1} or path <= {1, 2, 3} for path in paths)


def test_columns_are_sampled_uniformly_by_tree_level_and_node(device_type):
    noise = replace_labels(TABLE, RANDOM.normal(size=8000))

    def train_trees(**fractions):
        options = {"n_estimators": 150, "max_depth": 4, "learning_rate": 0, "device": device_type}
        return tb.train(
            noise, "label", **options | {"colsample_bynode": 1} | fractions
        ).ensemble.trees

    by_tree = [set(tree.feature[tree.left > 0]) for tree in train_trees(colsample_bytree=0.3)]
    assert max(map(len, by_tree)) == 3 and len(set(map(frozenset, by_tree))) > 60
    for fractions, match_rate in [
        ({"colsample_bylevel": 0.1}, 1),
        ({"colsample_bynode": 0.1}, 0.1),
    ]:
        top_features = np.array(
            [tree.feature[:3] for tree in train_trees(**fractions) if tree.left[:3].all()]
        )
        assert np.mean(top_features[:, 1] == top_features[:, 2]) == pytest.approx(
            match_rate, abs=0.08
        )
        assert np.bincount(top_features[:, 0], minlength=10).min() >= 4


@pytest.mark.parametrize(
    ("options", "hessian"),
    [({"subsample": 0.25}, 0.25), ({"subsample": 0.25, "sampling_method": "gradient_based"}, 1)],
)
def test_root_cover_matches_subsample_or_is_reweighted(device_type, options, hessian):
    model = tb.train(TABLE, "label", n_estimators=20, device=device_type, **options)
    covers = [tree.cover[0] / 8000 for tree in model.ensemble.trees]
    assert len(set(covers)) > 10 and np.mean(covers) == pytest.approx(hessian, rel=0.03)


def test_probabilities_are_corrected_for_negative_sampling(device_type):
    table = make_table(100_000, task="regression")
    clicks = replace_labels(table, table["label"].to_numpy() > 3)
    options = {
        "valid": clicks.slice(50_000),
        "eval_metric": ["calibration", "ne"],
        "device": device_type,
    }
    options |= {"n_estimators": 60, "max_depth": 3}
    rates = (
        tb.train(clicks.slice(0, 50_000), "label", negative_sampling_rate=rate, **options)
        for rate in (1, 0.1)
    )
    unsampled, sampled = ({m: v[-1] for m, v in model.history["valid"].items()} for model in rates)
    assert sampled["calibration"] == pytest.approx(unsampled["calibration"], abs=0.08)
    assert sampled["ne"] == pytest.approx(unsampled["ne"], abs=0.03) and sampled != unsampled


def test_leaves_satisfy_min_child_samples_and_max_delta_step(device_type):
    table = TABLE.append_column("weight", [RANDOM.lognormal(0, 2, 8000)])
    options = {"n_estimators": 1, "learning_rate": 1, "weight": "weight", "max_depth": 9}
    scores = tb.train(table, "label", min_child_samples=70, device=device_type, **options).predict(
        table
    )
    assert 70 <= np.unique(scores, return_counts=True)[1].min() < 80
    clipped = tb.train(
        table, "label", max_delta_step=0.3, base_score=0, device=device_type, **options
    )
    assert np.abs(clipped.predict(table)).max() == np.float32(0.3)


@pytest.mark.parametrize("alpha", [0.1, 0.9])
def test_quantile_coverage_matches_alpha_at_any_scale(device_type, alpha):
    table = replace_labels(TABLE, 1e6 * TABLE["label"].to_numpy())
    options = {"objective": "reg:quantileerror", "quantile_alpha": alpha, "max_depth": 3}
    scores = tb.train(table, "label", n_estimators=60, device=device_type, **options).predict(table)
    assert np.mean(table["label"].to_numpy() <= scores) == pytest.approx(alpha, abs=0.015)
    assert np.corrcoef(scores, table["label"])[0, 1] > 0.6


def test_custom_objective_and_metric_run_on_a_cluster(clusters):
    def compute_squared_gradients(label, margin):
        return margin - label, 0 * label + 1

    def absolute_error(label, prediction):
        return abs(prediction - label)

    options = {"n_estimators": 5, "base_score": 0, "valid": TABLE, "device": "cpu"}
    table = pa.concat_tables([TABLE] * 2)
    custom = tb.train(
        table,
        "label",
        objective=compute_squared_gradients,
        eval_metric=absolute_error,
        client=clusters(2),
        **options,
    )
    built_in = tb.train(table, "label", eval_metric="mae", **options)
    np.testing.assert_array_equal(custom.predict(TABLE), built_in.predict(TABLE))
    assert custom.history["valid"]["absolute_error"] == pytest.approx(
        built_in.history["valid"]["mae"]
    )


def simulate_clicks(seed, query_count=6000, query_size=8):
    """Simulate a ranker that sorted by f1 only, and a click rate that decays with position."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(2, query_count, query_size))
    position = np.argsort(np.argsort(-x[1] - 0.7 * random.normal(size=x[1].shape), axis=1), axis=1)
    clicked = random.random(position.shape) < 0.3 / (1 + np.exp(-2 * x[0])) / (1 + position)
    columns = {"f0": x[0], "f1": x[1], "position": position, "label": clicked.astype(int)}
    frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    return frame.assign(qid=np.repeat(np.arange(query_count), query_size))


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:pairwise"])
def test_debiasing_recovers_a_simulated_position_bias(device_type, objective):
    options = {"group": "qid", "objective": objective, "max_depth": 2, "device": device_type}
    debiased = tb.train(simulate_clicks(0), "label", position="position", **options)
    naive = tb.train(simulate_clicks(0), "label", exclude="position", **options)
    assert debiased.features == ["f0", "f1"]
    bias = np.array(debiased.position_bias) - debiased.position_bias[0]
    assert np.abs(bias + np.log(1 + np.arange(8))).max() < 0.4
    test_frame = simulate_clicks(1).drop(columns="position")
    correlations = [
        np.corrcoef(model.predict(test_frame), test_frame["f1"])[0, 1]
        for model in (debiased, naive)
    ]
    assert abs(correlations[0]) < 0.15 and correlations[1] > 0.35


def test_a_100000_row_query_trains_with_single_row_queries(device_type):
    table = make_table(100_500, task="ranking")
    table = table.set_column(6, "qid", [np.maximum(np.arange(100_500) - 99_999, 0)])
    for method in ("topk", "mean"):
        options = {"lambdarank_pair_method": method, "n_estimators": 5, "device": device_type}
        model = tb.train(table, "label", group="qid", min_child_weight=0, **options)
        assert model.report["queries"] == 501
        assert np.corrcoef(model.predict(table), table["label"])[0, 1] > 0.2


def make_category_table(category_count, rows, seed, strength=1.0):
    effects = strength * np.random.default_rng(0).normal(size=category_count)
    random = np.random.default_rng(seed)
    categories = random.integers(0, category_count, rows)
    return pa.table(
        {
            "id": pa.array(categories).cast("string"),
            "label": effects[categories] + random.normal(size=rows),
        }
    )


@pytest.mark.parametrize(
    ("category_count", "min_rmse"), [(2, 1), (16, 1), (255, 1.01), (257, 1.01), (9000, 1.12)]
)
def test_categories_are_learned_at_any_cardinality(device_type, tmp_path, category_count, min_rmse):
    holdout = make_category_table(category_count, 30_000, 2)
    model = tb.train(
        make_category_table(category_count, 40_000, 1),
        "label",
        valid=holdout,
        n_estimators=50,
        device=device_type,
    )
    assert model.history["valid"]["rmse"][-1] < 1.02 * min_rmse
    model.save(tmp_path / "model.json")
    loaded = tb.load(tmp_path / "model.json")
    assert (
        loaded.evaluate(holdout, device=device_type)["rmse"] == model.history["valid"]["rmse"][-1]
    )
    unseen, missing = loaded.predict(pa.table({"id": ["new", None]}))
    assert unseen == missing


@pytest.mark.parametrize("category_count", [200, 5000, 10**6])
def test_uninformative_categories_do_not_leak_labels(category_count):
    table, holdout = (
        make_category_table(category_count, 10_000, 1, 0),
        make_category_table(category_count, 10_000, 2, 0),
    )
    model = tb.train(table, "label", n_estimators=50)
    assert model.evaluate(holdout)["rmse"] < 1.02 and model.evaluate(table)["rmse"] > 0.93


def test_category_interactions_are_learned(device_type):
    categories, x = RANDOM.integers(0, 40, 20_000), RANDOM.normal(size=20_000)
    table = pa.table({"code": categories, "x": x, "label": (categories % 2 == 0) ^ (x > 0)})
    model = tb.train(
        table.slice(5000), "label", categorical="code", n_estimators=60, device=device_type
    )
    assert model.evaluate(table.slice(0, 5000), "error")["error"] < 0.02


def test_a_million_categories_give_one_encoding_under_any_budget(clusters):
    table, options = make_category_table(10**6, 1_500_000, 1), {"n_estimators": 2, "device": "cpu"}
    budgeted = tb.train(table, "label", host_memory="100MB", client=clusters(2), **options)
    assert serialize_model(budgeted) == serialize_model(tb.train(table, "label", **options))


def test_the_position_is_neither_a_feature_nor_needed_later():
    table = make_full_table(6000, "ranking")
    valid = table.drop_columns("slot")
    model = tb.train(table, "label", group="qid", position="slot", valid=valid, n_estimators=3)
    assert "slot" not in model.features and len(model.position_bias) == 7
    assert model.evaluate(valid) == {"ndcg@10": model.history["valid"]["ndcg@10"][-1]}
    with pytest.raises(tb.TallyboostError, match="cannot also be a feature"):
        tb.train(table, "label", group="qid", position="slot", features=["slot", "f0"])
