"""Voting-parallel split evaluation, and its automatic selection."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_table, serialize_model, start_cpu_cluster
from tree_support import check_growth, make_problem

import tallyboost as tb
from tallyboost.engine.trees.node_table import NODE_FIELD_COUNT
from tallyboost.engine.trees.params import TreeParams
from tallyboost.engine.trees.split_search import SearchScratch, SplitContext
from tallyboost.engine.trees.voting import VotingStrategy
from tallyboost.engine.trees.voting_kernels import (
    BIN_RANGE_OFFSETS,
    WindowHistograms,
    compute_bin_range_bounds,
    evaluate_windows,
)
from tallyboost.params.definitions import Params


@settings(max_examples=24)
@given(
    worker_count=st.integers(2, 4),
    sort_column=st.sampled_from([None, "label", "f0"]),
    task=st.sampled_from(["binary", "regression", "ranking"]),
    seed=st.integers(0, 99),
    missing=st.sampled_from([0, 0.3]),
    reg_lambda=st.sampled_from([0, 1, 100]),
    reg_alpha=st.sampled_from([0, 3]),
    min_child_weight=st.sampled_from([0, 1, 200]),
)
def test_exact_voting_is_byte_identical_to_a_full_reduction(
    clusters, worker_count, sort_column, task, seed, missing, **params
):
    table = make_table(17_000, 30, task, seed, missing)
    table = table.sort_by(sort_column) if sort_column else table
    options = {"group": "qid" if task == "ranking" else None, "device": "cpu", **params}
    options |= {"n_estimators": 3, "max_depth": 5, "client": clusters(worker_count)}
    voted = tb.train(table, "label", voting="exact", **options)
    assert voted.report["voted_rounds"] == 3
    assert serialize_model(voted) == serialize_model(
        tb.train(table, "label", voting="off", **options)
    )


def make_context(xp, histograms, params):
    """Return a context of one node, whose features have `histograms` (features, bins, 2)."""
    feature_count, bin_count, _ = histograms.shape
    return SplitContext(
        batch=xp.zeros((1, 4), int),
        nodes=xp.zeros((NODE_FIELD_COUNT, 2), int),
        quantization=xp.ones(5),
        params=xp.asarray(params, np.float64),
        constraints=xp.zeros((feature_count, 2), int),
        feature_indices=xp.arange(feature_count),
        offsets=xp.arange(feature_count + 1)[None] * bin_count,
        scores=xp.zeros((1, feature_count)),
        splits=xp.zeros((1, feature_count, 5), int),
    )


def compute_best_scores(device, histograms, params):
    xp, count = device.xp, len(histograms)
    context, sums = make_context(xp, histograms, params), xp.asarray(histograms.reshape(1, -1))
    windows = WindowHistograms(
        xp.arange(count), xp.ones((count, 2), int), 2 * context.offsets[0], sums
    )
    scratch = SearchScratch(
        xp.zeros((1, 1, 0), int), xp.zeros((1, 2, 0), np.int32), xp.zeros((1, 1), int)
    )
    device.run_kernel(evaluate_windows, count, context, scratch, windows)
    return device.to_host(context.scores[0])


def compute_range_bounds(device, histograms, params):
    xp, count = device.xp, len(histograms)
    context, pool = make_context(xp, histograms, params), xp.asarray(histograms.reshape(1, -1))
    ranges, bounds = xp.asarray(BIN_RANGE_OFFSETS), xp.zeros((count, len(BIN_RANGE_OFFSETS) - 1))
    device.run_kernel(
        compute_bin_range_bounds, count, context, pool, xp.arange(count), ranges, bounds
    )
    return device.to_host(bounds)


@given(
    worker_count=st.integers(2, 8),
    bin_count=st.sampled_from([2, 3, 40]),
    density=st.sampled_from([0.1, 0.5, 1]),
    reg_lambda=st.sampled_from([0, 1, 1000]),
    seed=st.integers(0, 999),
)
def test_the_bound_is_never_below_the_score(
    device, worker_count, bin_count, density, reg_lambda, seed
):
    random, shape = np.random.default_rng(seed), (worker_count, 500, bin_count)
    local = np.stack([random.integers(-50, 50, shape), random.integers(0, 4, shape)], axis=-1)
    local *= (random.random(shape) < density)[..., None]
    params = Params(reg_lambda=reg_lambda, min_child_weight=0, colsample_bynode=1)
    tree_params, scorer = TreeParams.from_params(params, 500), reference.SplitScorer(params, (1, 1))
    scores = compute_best_scores(device, local.sum(axis=0), tree_params)
    summed = np.pad(local.sum(axis=0), [(0, 0), (0, 0), (0, 1)])
    expected = [scorer.find_best_split(histogram, (-np.inf, np.inf), 0) for histogram in summed]
    assert scores.tolist() == [split[0] if split else -1 for split in expected]
    bounds = sum(
        compute_best_scores(device, histograms, tree_params.to_bound_params(worker_count))
        for histograms in local
    )
    range_bounds = sum(
        compute_range_bounds(device, histograms, tree_params.to_bound_params(worker_count))
        for histograms in local
    ).max(axis=1)
    assert (range_bounds >= scores * (1 - 1e-9)).all() and (bounds >= range_bounds).all()


def test_approximate_voting_on_one_worker_matches_the_reference(device):
    problem = make_problem(9000, 40)
    check_growth(device, problem, voting="approximate", top_k=1, max_depth=5)


def test_voting_sends_fewer_bytes_for_the_same_quality(clusters):
    options = {"valid": make_table(9000, 300, seed=1), "n_estimators": 8, "max_depth": 4}
    options |= {"client": clusters(2), "device": "cpu"}
    table = make_table(40_000, 300)
    off, exact, approximate = (
        tb.train(table, "label", voting=mode, top_k=top_k, **options)
        for mode, top_k in [("off", None), ("exact", None), ("approximate", 5)]
    )
    assert 5 * exact.report["bytes_exchanged"] < off.report["bytes_exchanged"]
    assert 10 * approximate.report["bytes_exchanged"] < off.report["bytes_exchanged"]
    losses = [model.history["valid"]["logloss"][-1] for model in (approximate, off)]
    assert losses[0] == pytest.approx(losses[1], rel=0.005)


def test_switching_modes_does_not_change_the_model():
    def alternate_modes():
        from tallyboost.engine.trees.voting import VotingStrategy

        def toggle_mode(self, *measurements):
            self.mode = "exact" if self.mode == "off" else "off"

        VotingStrategy.record_tree = toggle_mode

    table, options = make_table(17_000, 30), {"n_estimators": 6, "device": "cpu"}
    with start_cpu_cluster(2) as client:
        client.run(alternate_modes)
        model = tb.train(table, "label", client=client, **options)
    assert model.report["voted_rounds"] == 3
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **options))


def simulate_slowdown(get_seconds, round_count=200):
    """Return the time of "auto" over the optimum, if a tree takes get_seconds(mode, round)."""
    strategy, total = VotingStrategy("auto", 2, is_single_host=False), 0
    for round_index in range(round_count):
        seconds = get_seconds(strategy.mode, round_index)
        strategy.record_tree(seconds, 0.8 * seconds, 10**8 if strategy.mode == "off" else 10**7)
        total += seconds
    return total / sum(min(get_seconds(m, n) for m in ("off", "exact")) for n in range(round_count))


@pytest.mark.parametrize("exact_seconds", [0.2, 0.9, 1.1, 2])
def test_auto_is_close_to_the_faster_mode(exact_seconds):
    assert simulate_slowdown(lambda mode, _: 1 if mode == "off" else exact_seconds) < 1.06


def test_auto_stops_voting_when_it_becomes_slower():
    assert simulate_slowdown(lambda mode, n: 1 if mode == "off" else 0.5 + n / 100) < 1.05


@pytest.mark.parametrize(("is_single_host", "exchange_seconds"), [(False, 0.3), (True, 0.9)])
def test_auto_never_votes_if_communication_is_fast(is_single_host, exchange_seconds):
    strategy = VotingStrategy("auto", 4, is_single_host)
    for _ in range(200):
        strategy.record_tree(1.0, exchange_seconds, 10**8)
        assert strategy.mode == "off"
