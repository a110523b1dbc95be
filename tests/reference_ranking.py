"""Reference implementations of one query's ranking gradients and metrics."""

import itertools

import numpy as np


def compute_average_precision(hits, top_k=None):
    """`hits` is a 0/1 vector in rank order with at least one 1."""
    precisions = hits * np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return precisions[:top_k].sum() / min(hits.sum(), top_k or len(hits))


def compute_reciprocal_rank(hits, top_k=None):
    return 1 / (hits.argmax() + 1) if hits[:top_k].any() else 0


def compute_precision(hits, top_k):
    return hits[:top_k].mean()


def average_over_ties(metric, labels, scores, top_k):
    """Return the mean of `metric` over every order that is consistent with `scores`."""
    ties = [labels[scores == score] > 0 for score in np.unique(scores)[::-1]]
    orders = itertools.product(*(set(itertools.permutations(tie)) for tie in ties))
    return np.mean([metric(np.concatenate(order).astype(int), top_k) for order in orders])


def get_top_pairs(size, top_k):
    """Return the ranks of each pair's two rows."""
    return np.nonzero(np.arange(min(top_k, size))[:, None] < np.arange(size))


def compute_swap_deltas(objective, gains, upper, lower, top_k):
    """Return the metric change when each pair swaps ranks. `gains` are in rank order."""
    is_different = gains[upper] != gains[lower]
    if objective == "rank:pairwise" or not is_different.any():
        return is_different.astype(float)
    if objective == "rank:ndcg":
        discounts = 1 / np.log2(np.arange(len(gains)) + 2)
        ideal = (np.sort(gains)[::-1] * discounts)[:top_k].sum()
        return np.abs(gains[upper] - gains[lower]) * (discounts[upper] - discounts[lower]) / ideal
    deltas, baseline = np.zeros(len(upper)), compute_average_precision(gains)
    for pair in np.flatnonzero(is_different):
        swapped = gains.copy()
        swapped[[upper[pair], lower[pair]]] = gains[[lower[pair], upper[pair]]]
        deltas[pair] = abs(compute_average_precision(swapped) - baseline)
    return deltas


def compute_reference_lambdas(
    labels, scores, objective="rank:ndcg", top_k=32, gain=lambda label: 2.0**label - 1
):
    """Return (rows, 2) gradients and hessians. With no `top_k`, their mean under sampling."""
    order = np.argsort(-scores, kind="stable")
    labels, ranked = labels[order], scores[order].astype(np.float64)
    gains = gain(labels) if objective == "rank:ndcg" else labels
    upper, lower = get_top_pairs(len(labels), top_k or len(labels))
    delta = compute_swap_deltas(objective, gains, upper, lower, top_k)
    if ranked[0] != ranked[-1]:
        delta /= ranked[upper] - ranked[lower] + 0.01
    if not top_k:
        probability = 1 / np.maximum((labels[:, None] != labels).sum(axis=1), 1)
        delta *= probability[upper] + probability[lower]
    sign = np.sign(gains[upper] - gains[lower])
    concordance = 1 / (1 + np.exp(-sign * (ranked[upper] - ranked[lower])))
    gradient, hessian = (
        (1 - concordance) * delta,
        2 * np.maximum(concordance * (1 - concordance), 1e-16) * delta,
    )
    result, total = np.zeros((len(labels), 2)), 2 * gradient.sum()
    np.add.at(result, order[upper], np.stack([-sign * gradient, hessian], axis=1))
    np.add.at(result, order[lower], np.stack([sign * gradient, hessian], axis=1))
    return result * (np.log2(1 + total) / total if top_k and total else 1)
