"""Compares trees and holdout losses with those of XGBoost."""

import json

import numpy as np
import pyarrow as pa
import pytest
from support import make_table, to_feature_matrix

import tallyboost as tb
from tallyboost.engine.trees import gradient_quantizer

xgboost = pytest.importorskip("xgboost")

DEFAULT_PARAMS = {"max_depth": 6, "learning_rate": 0.1}  # tallyboost's defaults, with 200 rounds


def train_xgboost(table, objective, rounds, weight=None, **options):
    queries = table["qid"].to_numpy() if "qid" in table.column_names else None
    data = xgboost.DMatrix(
        to_feature_matrix(table), table["label"].to_numpy(), weight=weight, qid=queries
    )
    if "offset" in table.column_names:
        data.set_base_margin(table["offset"].to_numpy())
    return xgboost.train({"objective": objective, **DEFAULT_PARAMS, **options}, data, rounds), data


@pytest.mark.parametrize(
    "options", [{}, {"reg_lambda": 20.0, "reg_alpha": 1.5, "gamma": 2.0, "min_child_weight": 30}]
)
@pytest.mark.parametrize(
    ("task", "objective", "role"),
    [
        ("regression", "reg:squarederror", "weight"),
        ("binary", "binary:logistic", "weight"),
        ("binary", "binary:logistic", "offset"),
        ("ranking", "rank:ndcg", None),
    ],
)
def test_first_trees_agree_on_few_distinct_values(device_type, task, objective, role, options):
    table = make_table(20_000, task=task, missing=0.1, query_rows=50)
    for index in range(6):
        table = table.set_column(index, f"f{index}", [np.round(2 * table[index].to_numpy())])
    values, columns = np.random.default_rng(0).uniform(0.5, 2, 20_000), {}
    if role:
        table, columns = table.append_column(role, [values]), {role: role}
    # Later ranking trees depend on the order of nearly equal scores, so only the first is compared.
    rounds, options = 1 if task == "ranking" else 3, {**options, "max_depth": 4}
    # XGBoost neither scales these defaults by the weights, nor fits an intercept beside an offset.
    options = {"reg_lambda": 1.0, "min_child_weight": 1.0} | options
    options |= {"base_score": 0.5} if role == "offset" else {}
    group = "qid" if task == "ranking" else None
    model = tb.train(
        table, "label", group=group, n_estimators=rounds, device=device_type, **columns, **options
    )
    weight = values if role == "weight" else None
    booster, data = train_xgboost(table, objective, rounds, weight, **options)
    expected_trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"][
        "trees"
    ]
    for tree, expected_tree in zip(model.ensemble.trees, expected_trees, strict=True):
        is_internal = np.array(expected_tree["left_children"]) > 0
        assert (
            tree.feature[tree.left > 0].tolist()
            == np.array(expected_tree["split_indices"])[is_internal].tolist()
        )
        np.testing.assert_allclose(tree.gain, expected_tree["loss_changes"], rtol=5e-3, atol=5e-3)
    expected = booster.predict(data, output_margin=True)
    np.testing.assert_allclose(model.predict(table, "margin"), expected, atol=1e-4)


def make_skewed_case(name, seed, rows=40_000):
    """Return a table and the mask of its inliers. Feature 5 separates them from the outliers."""
    table = make_table(rows, task="regression", seed=seed)
    signal, marker = table["label"].to_numpy(), table["f5"].to_numpy()
    is_outlier = marker > 2.326  # 1% of rows
    if name == "rare positives":
        label = (signal > 5.6).astype(int)
        return table.set_column(6, "label", [label]), np.ones(rows, bool)
    table = table.set_column(5, "f5", [np.floor(marker - 2.326)])
    if name == "large labels":
        # Large labels that could not be predicted would dominate the loss in either library.
        outliers = 1e7 * np.ceil(marker - 2.326)
        return table.set_column(6, "label", [np.where(is_outlier, outliers, signal)]), ~is_outlier
    # With nearly all the weight in 400 rows, the cut positions change either library's loss
    # by 5% from seed to seed. Few distinct values give both the same cuts.
    for index in range(5):
        table = table.set_column(index, f"f{index}", [np.round(20 * table[index].to_numpy())])
    exponents = np.where(is_outlier, 6, np.clip(np.floor(marker - 2.326) + 2, -3, 1))
    return table.append_column("weight", [10.0**exponents]), ~is_outlier


def compute_loss_ratios(name, device_type, seed_count, rounds=200, rows=40_000, **options):
    """Return the ratio of the mean holdout loss to XGBoost's, on all rows and on the inliers."""
    objective = "binary:logistic" if name == "rare positives" else "reg:squarederror"
    losses = np.zeros((2, 2))
    for seed in range(seed_count):
        (table, _), (test, is_inlier) = (
            make_skewed_case(name, seed, rows),
            make_skewed_case(name, 99 + seed, rows),
        )
        column = "weight" if name == "extreme weights" else None
        model = tb.train(
            table, "label", weight=column, n_estimators=rounds, device=device_type, **options
        )
        booster, _ = train_xgboost(
            table, objective, rounds, column and table[column].to_numpy(), **options
        )
        xgboost_margin = booster.inplace_predict(to_feature_matrix(test), predict_type="margin")
        label, weight = test["label"].to_numpy(), test[column].to_numpy() if column else None
        for side, margin in enumerate([model.predict(test, "margin"), xgboost_margin]):
            row_losses = (margin - label) ** 2
            if objective == "binary:logistic":
                assert 0.0005 < label.mean() < 0.002
                row_losses = np.logaddexp(0, margin * (1 - 2 * label))
            losses[side] += np.average(row_losses, weights=weight), row_losses[is_inlier].mean()
    print(name, losses[0] / losses[1])
    return losses[0] / losses[1]


@pytest.mark.parametrize(
    ("name", "rows"),
    [("rare positives", 150_000), ("large labels", 40_000), ("extreme weights", 40_000)],
)
def test_loss_on_skewed_data_is_within_two_percent(device_type, name, rows):
    assert compute_loss_ratios(name, device_type, seed_count=5, rows=rows).max() < 1.02


def test_large_labels_need_more_than_sixteen_bits(device_type, monkeypatch):
    options = {"seed_count": 3, "rounds": 30, "base_score": 0.0}
    assert compute_loss_ratios("large labels", device_type, **options).max() < 1.02
    monkeypatch.setattr(gradient_quantizer, "QUANTIZATION_WIDTHS", (16, 16, 16))
    assert compute_loss_ratios("large labels", device_type, **options)[1] > 1.02


def test_ranking_quality_on_mq2008(device_type, public_data):
    import pyarrow.parquet as pq
    from sklearn.metrics import ndcg_score

    table = pa.concat_tables(map(pq.read_table, sorted(public_data.glob("mq2008/*.parquet"))))
    table = table.sort_by("qid")
    folds, scores = np.unique(table["qid"], return_inverse=True)[1] % 5, ([], [])
    for fold in range(5):
        train, test = table.filter(folds != fold), table.filter(folds == fold)
        tallyboost_margin = tb.train(train, "label", group="qid", device=device_type).predict(test)
        xgboost_margin = train_xgboost(train, "rank:ndcg", 200)[0].inplace_predict(
            to_feature_matrix(test)
        )
        labels, queries = test["label"].to_numpy(), test["qid"].to_numpy()
        for query in np.unique(queries[labels > 0]):
            rows = queries == query
            for side, margin in zip(scores, (tallyboost_margin, xgboost_margin), strict=True):
                side.append(ndcg_score([2.0 ** labels[rows] - 1], [margin[rows]], k=10))
    print(np.mean(scores, axis=1))
    assert np.mean(scores[0]) > np.mean(scores[1]) - 0.01
