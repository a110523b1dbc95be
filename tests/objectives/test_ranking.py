"""Sorting within queries, and ranking gradients."""

import numpy as np
import pytest
from objective_support import (
    compute_margins_and_scale,
    get_query_slices,
    make_objective,
    make_ranking_data,
    make_rows,
    run_gradient_kernels,
)
from reference_ranking import compute_reference_lambdas

from tallyboost.objectives.query_groups import RANKING_BYTES_PER_ROW, SORT_TILE_ROWS

RANKERS = ["rank:ndcg", "rank:pairwise", "rank:map"]


def make_query_rows(name, sizes, ties):
    return make_ranking_data(0, sizes, ties, label_count=2 if name == "rank:map" else 4)


def make_row_hashes(count):
    return np.random.default_rng(3).integers(0, 2**32, count)


@pytest.mark.parametrize("ties", [None, 3])
@pytest.mark.parametrize("tile", SORT_TILE_ROWS.values())
def test_queries_are_sorted_stably(device, monkeypatch, tile, ties):
    monkeypatch.setitem(SORT_TILE_ROWS, device.device_type, tile)
    sizes = [5000, 1, 1024, 70_000, 3073, *[17] * 40_000]
    label, margin = make_ranking_data(0, sizes, ties)
    rows = make_rows(device, label, margin, sizes=sizes)
    rows.queries.sort_rows(rows.margin[0])
    expected = np.lexsort((-margin, np.repeat(np.arange(len(sizes)), sizes)))
    np.testing.assert_array_equal(device.to_host(rows.queries.sorted_rows), expected)
    np.testing.assert_array_equal(device.to_host(rows.queries.sorted_scores), margin[expected])


@pytest.mark.parametrize("name", RANKERS)
@pytest.mark.parametrize("ties", [None, 2, 0])
def test_top_pairs(device, name, ties):
    sizes = [1, 2, 31, 32, 33, 1025, *np.arange(100) % 70 + 1]
    sizes += [] if name == "rank:map" else [1024, 2049, 20_000]  # MAP's reference is quadratic
    label, margin = make_query_rows(name, sizes, ties)
    label[3:34] = 1  # a query with one label
    weight = np.random.default_rng(1).random(len(label))
    rows = make_rows(device, label, margin, weight, sizes)
    actual = run_gradient_kernels(device, make_objective(name), rows, 3.0)
    for query in get_query_slices(sizes):
        expected = (
            compute_reference_lambdas(label[query], margin[query], name) * 3 * weight[query, None]
        )
        np.testing.assert_allclose(actual[query], expected, rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"lambdarank_num_pair_per_sample": 3}, {"top_k": 3}),
        ({"ndcg_exp_gain": False}, {"gain": lambda label: label}),
        ({"label_gain": [0, 2, 2, 50]}, {"gain": np.array([0, 2, 2, 50]).take}),
    ],
)
def test_ranking_options(device, options, reference):
    sizes = [1, 5, 40, 200]
    label, margin = make_ranking_data(0, sizes, None)
    label = label * 20.5 if "ndcg_exp_gain" in options else label
    rows = make_rows(device, label, margin, sizes=sizes)
    actual = run_gradient_kernels(device, make_objective("rank:ndcg", **options), rows)
    expected = [
        compute_reference_lambdas(label[q], margin[q], **reference) for q in get_query_slices(sizes)
    ]
    np.testing.assert_allclose(actual, np.concatenate(expected), rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize("name", RANKERS)
def test_sampled_pairs_converge_to_expectation(device, name):
    sizes = [1, 2, 7, 7, 33, 45]
    label, margin = make_query_rows(name, sizes, 4)
    label[3:10] = 1
    rows = make_rows(device, label, margin, sizes=sizes, row_hashes=make_row_hashes(len(label)))
    options = {"lambdarank_pair_method": "mean", "lambdarank_num_pair_per_sample": 100_000}
    actual = run_gradient_kernels(device, make_objective(name, **options), rows)
    for query in get_query_slices(sizes):
        expected = compute_reference_lambdas(label[query], margin[query], name, top_k=None)
        np.testing.assert_allclose(actual[query], expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("name", RANKERS)
@pytest.mark.parametrize("method", ["topk", "mean"])
def test_gradients_depend_only_on_query_and_round(device, name, method):
    sizes = [100_000, 1, 1500, *[20] * 50]
    label, margin = make_query_rows(name, sizes, None)
    label[: sizes[0]] = np.arange(sizes[0]) % 2
    row_hashes = make_row_hashes(len(label))
    objective = make_objective(name, lambdarank_pair_method=method)

    def compute_gradients(first, last, round_index):
        part = slice(sum(sizes[:first]), sum(sizes[:last]))
        queries = {"sizes": sizes[first:last], "row_hashes": row_hashes[part]}
        rows = make_rows(device, label[part], margin[part], **queries)
        return run_gradient_kernels(device, objective, rows, round_index=round_index)

    unsplit = compute_gradients(0, None, 7)
    parts = [compute_gradients(*bounds, 7) for bounds in [(0, 1), (1, 1), (1, 20), (20, None)]]
    np.testing.assert_array_equal(np.concatenate(parts), unsplit)
    assert np.array_equal(compute_gradients(1, None, 8), unsplit[sizes[0] :]) == (method == "topk")
    longest = unsplit[: sizes[0], 0].astype(float)
    assert abs(longest.sum()) < 1e-4 * np.abs(longest).sum()  # each pair's gradients cancel


def test_query_weights_are_scaled_to_a_mean_of_one(device):
    rows = make_rows(device, [0, 1, 1], [0, 0, 0], [2, 2, 6], [2, 1], query_weights=[2, 6])
    assert compute_margins_and_scale(device, make_objective("rank:ndcg"), [rows]) == ((0.0,), 0.25)


@pytest.mark.parametrize("name", RANKERS)
@pytest.mark.parametrize("sizes", [[1] * 5000, [5000]], ids=["short", "long"])
def test_scratch_memory_is_within_ranking_bytes_per_row(device, name, sizes):
    zeros = np.zeros(5000)
    rows = make_rows(device, zeros, zeros, (), sizes, np.ones(len(sizes)), zeros)
    objective = make_objective(name, lambdarank_pair_method="mean")
    binding = objective.bind_gradients(device, rows, 1.0, device.xp.zeros(1, np.int64))
    queries = rows.queries
    allocated = [*vars(queries).values(), *queries._buffers]
    for argument in binding._arguments:
        allocated += argument if isinstance(argument, tuple) else [argument]
    # These belong to the page, or are views of arrays that are counted.
    shared = rows.label, rows.row_hashes, queries.sorted_scores, queries.sorted_rows, queries.ends
    arrays = {id(a): a for a in allocated if id(a) not in map(id, shared)}
    assert sum(getattr(a, "nbytes", 0) for a in arrays.values()) // 5000 <= RANKING_BYTES_PER_ROW
