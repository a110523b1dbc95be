"""Per-query ranking metrics.

Each is its expectation over the orders of tied rows, so row order cannot bias it. A scoring
function takes one query's `scores` and row indices `rows` in rank order, the page's `labels` and
the cutoff `top_k`. It returns UNDEFINED_SCORE if the metric is undefined for the query.
"""

from __future__ import annotations

import numpy as np

from tallyboost.collective.reductions import add_exact
from tallyboost.devices.primitives import (
    Array,
    Function,
    Scalar,
    WorkRange,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.objectives.query_groups import DcgTables, SortedQueries, get_label_gain

UNDEFINED_SCORE = -1.0


def find_tie_end(scores: Array, first: int) -> int:
    """Return the end of the run of equal `scores` that starts at rank `first`."""
    end = first + 1
    while end < len(scores) and scores[end] == scores[first]:
        end += 1
    return end


def count_relevant(labels: Array, rows: Array, first: int, end: int) -> int:
    """Count the positive `labels` among `rows[first:end]`."""
    hits = 0
    for rank in range(first, end):
        hits += 1 if labels[rows[rank]] > 0 else 0
    return hits


def compute_ndcg(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    gains, discounts, ideal_dcg = tables
    total, first = 0.0, 0
    while first < top_k:
        end, gain, discount = find_tie_end(scores, first), 0.0, 0.0
        for rank in range(first, end):
            gain += get_label_gain(labels[rows[rank]], gains)
            discount += discounts[rank] if rank < top_k else 0.0
        total += gain / (end - first) * discount
        first = end
    return total / ideal_dcg[query] if ideal_dcg[query] > 0 else UNDEFINED_SCORE


def compute_query_ap(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    total, first, hits_above = 0.0, 0, 0
    while first < top_k:
        end = find_tie_end(scores, first)
        hits = count_relevant(labels, rows, first, end)
        # The probability of a hit at one rank of the tie, conditional on a hit at another.
        hit_probability = (hits - 1) / max(end - first - 1, 1)
        for rank in range(first, min(end, top_k)):
            expected_hits = hits_above + 1 + (rank - first) * hit_probability
            total += hits / (end - first) * expected_hits / (rank + 1)
        first, hits_above = end, hits_above + hits
    relevant = hits_above + count_relevant(labels, rows, first, len(scores))
    return total / min(relevant, top_k) if relevant else UNDEFINED_SCORE


def compute_reciprocal_rank(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    first = 0
    while first < len(scores):
        end = find_tie_end(scores, first)
        hits = count_relevant(labels, rows, first, end)
        if hits:
            total, miss_probability = 0.0, 1.0
            for rank in range(first, min(end - hits + 1, top_k)):
                total += miss_probability * hits / (end - rank) / (rank + 1)
                miss_probability *= 1 - hits / (end - rank)
            return total
        first = end
    return UNDEFINED_SCORE


def compute_precision_at_k(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    total, first = 0.0, 0
    while first < top_k:
        end = find_tie_end(scores, first)
        hits = count_relevant(labels, rows, first, end)
        total += hits * (min(end, top_k) - first) / (end - first)
        first = end
    return total / top_k


def compute_query_auc(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    concordant, first, hits_above = 0.0, 0, 0
    while first < len(scores):
        end = find_tie_end(scores, first)
        hits = count_relevant(labels, rows, first, end)
        concordant += (end - first - hits) * (hits_above + hits / 2)
        first, hits_above = end, hits_above + hits
    pair_count = hits_above * (len(scores) - hits_above)
    return concordant / pair_count if pair_count else UNDEFINED_SCORE


def compute_query_aucpr(
    scores: Array, rows: Array, labels: Array, top_k: int, tables: DcgTables, query: int
) -> Scalar:
    """Return the average precision, with ties as one threshold as in `ScoreHistogram`."""
    total, first, hits_above = 0.0, 0, 0
    while first < len(scores):
        end = find_tie_end(scores, first)
        hits = count_relevant(labels, rows, first, end)
        first, hits_above = end, hits_above + hits
        total += hits * hits_above / end
    return total / hits_above if 0 < hits_above < len(scores) else UNDEFINED_SCORE


compute_query_score: Function = compute_ndcg  # replaced by `Kernel.specialize`


@kernel
def add_query_scores(
    span: WorkRange,
    labels: Array,
    weights: Array,
    queries: SortedQueries,
    tables: DcgTables,
    top_k: int,
    empty_score: float,
    limbs: Array,
    slot: int,
) -> None:
    """Add the weighted query scores to `slot` of an `ExactSums`, and the weights to the next.

    `labels` is float32 (rows,), and `weights` float32 (queries,) or empty. `empty_score` replaces
    an undefined score; if it is also undefined, the query is excluded.
    """
    offsets, ends, scores, rows = queries
    for query in iter_thread_items(span):
        start, end = offsets[query], ends[query]
        if start == end:
            continue
        depth = min(top_k, end - start)
        score = compute_query_score(
            scores[start:end], rows[start:end], labels, depth, tables, query
        )
        score = empty_score if score == UNDEFINED_SCORE else score
        if score != UNDEFINED_SCORE:
            weight = weights[query] if weights.size else np.float32(1)
            add_exact(limbs, get_accumulator_index(span), slot, score * weight)
            add_exact(limbs, get_accumulator_index(span), slot + 1, weight)
