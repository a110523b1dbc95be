"""The built-in metrics, against scikit-learn, SciPy and reference implementations."""

import math

import numpy as np
import pytest
import reference_ranking as reference
from objective_support import (
    LARGE_ROW_COUNT,
    evaluate_metrics,
    get_query_slices,
    make_objective,
    make_ranking_data,
    make_rows,
    run_on_worker_threads,
)
from scipy import special, stats
from sklearn import metrics as sk

from tallyboost.exceptions import TallyboostError
from tallyboost.metrics.registry import parse_metric, resolve_metrics

BINARY, RANKER = make_objective("binary:logistic"), make_objective("rank:ndcg")


def make_pages(device, label, margin, weight=None):
    return [
        make_rows(device, label[part], margin[..., part], () if weight is None else weight[part])
        for part in (slice(0, 1000), slice(0, 0), slice(1000, None))
    ]


def assert_metrics(device, objective, pages, expected, **tolerance):
    assert evaluate_metrics(device, objective, pages, *expected) == pytest.approx(
        expected, **tolerance
    )


@pytest.mark.parametrize(
    ("spread", "positive_fraction", "weighted"),
    [
        ("wide", 0.5, False),
        ("wide", 0.001, True),
        ("tied", 0.5, True),
        ("tiny", 0.1, False),
        ("constant", 0.5, True),
    ],
)
def test_binary_metrics(device, spread, positive_fraction, weighted):
    random = np.random.default_rng(0)
    label = (random.random(LARGE_ROW_COUNT) < positive_fraction).astype(int)
    margin = label + random.standard_normal(LARGE_ROW_COUNT)
    margins = {"wide": margin, "tied": margin.round(), "tiny": 5 + margin / 1e4}
    margin = margins.get(spread, 0 * margin).astype(np.float32).astype(float)
    weight = random.lognormal(size=LARGE_ROW_COUNT) if weighted else None
    pages = make_pages(device, label, margin, weight)
    probability, weighting = special.expit(margin), {"sample_weight": weight}
    rate, logloss = np.average(label, weights=weight), sk.log_loss(label, probability, **weighting)
    means = {
        "rmse": sk.root_mean_squared_error(label, probability, **weighting),
        "logloss": logloss,
        "ne": logloss / stats.entropy([rate, 1 - rate]),
        "calibration": np.average(probability, weights=weight) / rate,
        "error": np.average(label != (probability > 0.5), weights=weight),
        "error@0.8": np.average(label != (probability > 0.8), weights=weight),
    }
    assert_metrics(device, BINARY, pages, means, rel=1e-6)
    areas = {
        "auc": sk.roc_auc_score(label, margin, **weighting),
        "aucpr": sk.average_precision_score(label, margin, **weighting),
    }
    assert_metrics(device, BINARY, pages, areas, abs=1e-4)


@pytest.mark.parametrize("negative_count", [3000, 300_000])
def test_auc_is_exact_with_a_small_class(device, negative_count):
    label = (np.arange(negative_count + 3000) < 3000).astype(int)
    margin = np.random.default_rng(0).standard_normal(len(label)).astype(np.float32)
    expected = {"auc": sk.roc_auc_score(label, margin)}
    assert_metrics(device, BINARY, make_pages(device, label, margin), expected, abs=1e-12)


def test_aucpr_distinguishes_adjacent_floats(device):
    label, margin = [1, 0, 1, 1, 0, 1], np.float32(1) + np.float32(2**-23) * np.arange(6)
    expected = {"aucpr": sk.average_precision_score(label, margin)}
    assert_metrics(device, BINARY, [make_rows(device, label, margin)], expected, abs=1e-12)


def test_metrics_that_need_both_classes_are_undefined_with_one(device):
    rows = make_rows(device, [0, 0], [1, 2], sizes=[2])
    actual = evaluate_metrics(
        device, BINARY, [rows], "auc", "aucpr", "ne", "calibration", "query-auc"
    )
    assert np.isnan([*actual.values()]).all()


def test_regression_metrics(device):
    random = np.random.default_rng(0)
    label, margin, weight = (
        random.poisson(3, 3000) + 1,
        random.normal(1, 1, 3000),
        random.random(3000),
    )
    mean, weighting = np.exp(margin), {"sample_weight": weight}

    def average(values):
        return np.average(values, weights=weight)

    def tweedie(power):
        deviance = sk.mean_tweedie_deviance(label, mean, power=power, **weighting)
        return deviance / 2 - average(label ** (2 - power)) / (1 - power) / (2 - power)

    expected = {
        "mae": sk.mean_absolute_error(label, mean, **weighting),
        "mphe": average(special.pseudo_huber(2, label - mean)),
        "quantile": sk.mean_pinball_loss(label, mean, alpha=0.9, **weighting),
        "poisson-nloglik": -average(stats.poisson.logpmf(label, mean)),
        "gamma-deviance": sk.mean_gamma_deviance(label, mean, **weighting),
        "gamma-nloglik": -average(stats.gamma.logpdf(label, 1, scale=mean)),
        "tweedie-nloglik": tweedie(1.2),
        "tweedie-nloglik@1.7": tweedie(1.7),
    }
    options = {"huber_slope": 2, "quantile_alpha": 0.9, "tweedie_variance_power": 1.2}
    objective = make_objective("reg:tweedie", **options)
    assert_metrics(device, objective, make_pages(device, label, margin, weight), expected, rel=1e-6)


def test_multiclass_metrics(device):
    random = np.random.default_rng(0)
    label, weight = random.integers(0, 5, 3000), random.random(3000)
    margin = random.normal(1000, 2, (5, 3000)).round()
    expected = {
        "mlogloss": sk.log_loss(label, special.softmax(margin, 0).T, sample_weight=weight),
        "merror": 1 - sk.accuracy_score(label, margin.argmax(0), sample_weight=weight),
    }
    pages = make_pages(device, label, margin, weight)
    assert_metrics(device, make_objective("multi:softprob", 5), pages, expected, rel=1e-6)


def test_loss_beyond_float32_is_infinite(device):
    rows = make_rows(device, [1e30, 0], [0, 0])
    assert evaluate_metrics(device, make_objective("reg:squarederror"), [rows]) == {
        "rmse": math.inf
    }


@pytest.mark.parametrize(
    ("ties", "options", "gains"),
    [
        (None, {}, [0, 1, 3, 7]),
        (0, {}, [0, 1, 3, 7]),
        (2, {"ndcg_exp_gain": False}, [0, 1, 2, 3]),
        (2, {"label_gain": (0, 1, 1, 30)}, [0, 1, 1, 30]),
    ],
)
def test_ndcg_and_query_auc(device, ties, options, gains):
    sizes = [1500, *np.arange(120) % 40 + 2]
    label, margin = make_ranking_data(1, sizes, ties)
    weights, queries = np.random.default_rng(2).random(len(sizes)), get_query_slices(sizes)
    rows = make_rows(device, label, margin, sizes=sizes, query_weights=weights)

    def ndcg(top_k):
        query_scores = [
            sk.ndcg_score([np.take(gains, label[q])], [margin[q]], k=top_k) for q in queries
        ]
        return np.average(query_scores, weights=weights)

    empty = np.average([not label[q].any() for q in queries], weights=weights)
    mixed = [i for i, q in enumerate(queries) if label[q].any() and not label[q].all()]
    areas = [sk.roc_auc_score(label[queries[i]] > 0, margin[queries[i]]) for i in mixed]
    expected = {"ndcg@5-": ndcg(5), "query-auc": np.average(areas, weights=weights[mixed])}
    expected |= {"ndcg@5": expected["ndcg@5-"] + empty, "ndcg-": ndcg(None)}
    assert_metrics(device, make_objective("rank:ndcg", **options), [rows], expected, abs=1e-6)


@pytest.mark.parametrize("ties", [None, 1, 0])
def test_binary_relevance_metrics_are_means_over_tied_orders(device, ties):
    sizes = np.arange(140) % 7 + 1
    label, margin = make_ranking_data(1, sizes, ties, label_count=3)
    weights = np.random.default_rng(2).random(len(sizes))

    def mean(metric, top_k, empty):
        query_scores = [
            reference.average_over_ties(metric, label[q], margin[q], top_k)
            if label[q].any()
            else empty
            for q in get_query_slices(sizes)
        ]
        return np.average(query_scores, weights=weights)

    expected = {
        "map": mean(reference.compute_average_precision, None, 1),
        "map@3-": mean(reference.compute_average_precision, 3, 0),
        "mrr-": mean(reference.compute_reciprocal_rank, None, 0),
        "mrr@2": mean(reference.compute_reciprocal_rank, 2, 1),
        "precision@3": mean(reference.compute_precision, 3, 0),
        "pre@1": mean(reference.compute_precision, 1, 0),
    }
    rows = make_rows(device, label, margin, sizes=sizes, query_weights=weights)
    assert_metrics(device, RANKER, [rows], expected, abs=1e-6)


def test_metrics_are_independent_of_sharding(device_type):
    label, margin = (
        a.reshape(-1, 10) for a in make_ranking_data(0, [10] * 3000, None, label_count=2)
    )
    weight = np.random.default_rng(1).lognormal(size=label.shape)
    names = "logloss", "ne", "calibration", "auc", "aucpr", "ndcg@3", "map", "mrr", "query-auc"

    def evaluate_shards(*shards):
        def evaluate_shard(device, reducer, rank):
            pages = [
                make_rows(
                    device,
                    *(a[q].ravel() for a in (label, margin, weight)),
                    [10] * len(q),
                    weight[q, 0],
                )
                for q in shards[rank]
            ]
            return evaluate_metrics(device, BINARY, pages, *names, reducer=reducer)

        return run_on_worker_threads(device_type, len(shards), evaluate_shard)

    parts = np.split(np.random.default_rng(2).permutation(3000), [0, 7, 1000])
    assert (
        evaluate_shards(parts[:1], parts[1:3], parts[3:]) == evaluate_shards([np.arange(3000)]) * 3
    )


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [
        ("rmse", 1, 2),
        ("map@3", 0.9, 0.8),
        ("calibration", 1.1, 0.8),
        ("calibration", 0.9, 1.2),
        ("auc", 0, math.nan),
    ],
)
def test_signed_score_is_higher_for_better_value(name, better, worse):
    assert parse_metric(name).get_signed_score(better) > parse_metric(name).get_signed_score(worse)


@pytest.mark.parametrize(
    ("name", "objective", "message"),
    [
        ("rmse", "multi:softprob", "one prediction per row"),
        ("auc", "multi:softprob", "one prediction per row"),
        ("mlogloss", "reg:squarederror", "needs class probabilities"),
        ("mlogloss", "custom", "needs class probabilities"),
        ("logloss", "rank:ndcg", "needs probabilities"),
        ("gamma-deviance", "reg:squarederror", "needs positive means"),
        ("mrr@3", "binary:logistic", "needs a group column"),
        ("error@1.5", "binary:logistic", "above 0 and below 1"),
        ("tweedie-nloglik@2", "reg:tweedie", "above 1 and below 2"),
        ("ndcg@0", "rank:ndcg", "Unknown metric"),
        ("precision", "rank:ndcg", "Did you mean 'precision@10'"),
        (3, "rank:ndcg", "a name or a function"),
    ],
)
def test_inapplicable_metric_is_rejected(name, objective, message):
    with pytest.raises(TallyboostError, match=message):
        resolve_metrics([name], make_objective(objective, 1 + 2 * ("multi" in objective)), False)


def test_ndcg_accepts_labels_that_have_gains():
    (metric,) = resolve_metrics(
        ["ndcg", "ndcg"], make_objective("rank:pairwise", label_gain=(0, 4)), True
    )
    assert (metric.domain.high, metric.domain.is_integer) == (1, True)
