"""Unoptimized NumPy reference implementations of the tree kernels."""

from types import SimpleNamespace

import numpy as np


def hash_uint32(words):
    words = np.asarray(words).astype(np.uint32)
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    words = (words ^ words >> 15) * np.uint32(0x846CA68B)
    return words ^ words >> 16


def compute_reference_row_hashes(first_row, row_count, seed):
    rows = first_row + np.arange(row_count, dtype=np.int64)
    salts = hash_uint32(hash_uint32(rows >> 32).astype(np.int64) + seed)
    return hash_uint32(hash_uint32(rows) ^ salts)


def quantize_reference_gradients(values, steps, row_hashes, round_number):
    """Convert `values` (rows, 2) to multiples of `steps`, with unbiased stochastic rounding."""
    noise = hash_uint32(row_hashes + hash_uint32([round_number]))
    uniform = (np.stack([noise & 0xFFFF, noise >> 16], axis=1) + 0.5) / 65536
    scaled = (values / np.asarray(steps)).astype(np.float32)
    return np.floor(scaled).astype(np.int64) + (uniform < scaled - np.floor(scaled))


def build_histogram(bins, values, bin_count):
    histogram = np.zeros((bin_count, values.shape[1]), np.int64)
    np.add.at(histogram, bins, values)
    return histogram


class SplitScorer:
    """Weights and scores of (gradient, hessian, row count) sums, within a node's bounds."""

    def __init__(self, params, steps):
        self.l2, self.l1 = max(params.reg_lambda / steps[1], 1e-9), params.reg_alpha / steps[0]
        self.min_hessian = max(params.min_child_weight / steps[1], 1)
        self.min_row_count = params.min_child_samples if params.min_child_samples > 1 else 0

    def regularize_sums(self, sums, extra_l2=0.0):
        gradient = np.sign(sums[..., 0]) * np.maximum(np.abs(sums[..., 0]) - self.l1, 0.0)
        return gradient, sums[..., 1] + (self.l2 + extra_l2)

    def compute_weight(self, sums, bounds, extra_l2=0.0):
        gradient, hessian = self.regularize_sums(sums, extra_l2)
        return np.clip(np.where(sums[..., 1] > 0, -gradient / hessian, 0), *bounds)

    def compute_score(self, sums, bounds, extra_l2=0.0):
        gradient, hessian = self.regularize_sums(sums, extra_l2)
        weight = self.compute_weight(sums, bounds, extra_l2)
        clipped = -(2 * sums[..., 0] * weight + hessian * weight**2 + 2 * self.l1 * np.abs(weight))
        return np.where(np.isin(weight, bounds), clipped, gradient**2 / hessian)

    def find_best_split(self, histogram, bounds, sign, extra_l2=0.0):
        """Return (score, last left bin, whether missing values go left), or None."""
        prefix_sums = np.cumsum(histogram[1:], axis=0)
        left = np.stack([prefix_sums, prefix_sums + histogram[0]], axis=1)
        right = histogram.sum(axis=0) - left
        scores = self.compute_score(left, bounds, extra_l2)
        scores += self.compute_score(right, bounds, extra_l2)
        is_too_small = np.minimum(left, right)[..., 1:] < (self.min_hessian, self.min_row_count)
        difference = self.compute_weight(right, bounds) - self.compute_weight(left, bounds)
        scores[is_too_small.any(axis=-1) | (difference * sign < 0)] = -1
        last, missing_left = np.unravel_index(scores.argmax(), scores.shape)
        return None if scores.max() < 0 else (scores.max(), last + 1, bool(missing_left))


def evaluate_feature(histogram, scorer, bounds, sign, is_categorical, params, steps):
    """Return a feature's best score and the mask of its bins that go left, or None."""
    bin_count = len(histogram)
    ranks, extra_l2, (gradients, hessians, _) = np.arange(bin_count), 0.0, histogram.T
    if is_categorical:
        min_hessian = max(params.min_level_weight * (bin_count - 1) / steps[1], 1)
        is_frequent = (ranks > 0) & (hessians >= min_hessian)
        means = (gradients / (hessians + params.cat_smooth / steps[1] + ~is_frequent)).astype("f4")
        keys = np.sign(means).astype(int) * np.abs(means).view(np.int32) >> 8
        ranks[np.lexsort((keys, ~is_frequent))] = np.arange(1, bin_count + 1)
        ranks, extra_l2 = ranks * is_frequent, params.level_l2 * (bin_count - 1) / steps[1]
        histogram = build_histogram(ranks, histogram, bin_count)
    if not (split := scorer.find_best_split(histogram, bounds, sign, extra_l2)):
        return None
    score, last, missing_left = split
    if not histogram[0, :2].any():
        missing_left = 2 * histogram[1 : last + 1, 1].sum() > histogram[:, 1].sum()
    return score, np.where(ranks > 0, ranks <= last, missing_left)


def grow_reference_tree(bins, bin_counts, pairs, steps, params, categorical=()):
    """Return breadth-first nodes as (feature, mask of left bins, value), and each row's value.

    Applies one split at a time, in the order of `params.grow_policy`.
    """
    scorer, values = SplitScorer(params, steps), np.column_stack([pairs, np.ones(len(pairs), int)])
    signs = params.monotone_constraints or [0] * len(bins)
    groups = [*map(set, params.interaction_constraints), *({f} for f in range(len(bins)))]
    groups = groups if params.interaction_constraints else [set(range(len(bins)))]

    def create_node(rows, depth, bounds, path):
        total, best = values[rows].sum(axis=0), None
        for feature in range(len(bins) if depth < (params.max_depth or np.inf) else 0):
            if any(path | {feature} <= group for group in groups):
                histogram = build_histogram(bins[feature, rows], values[rows], bin_counts[feature])
                constraints = bounds, signs[feature], feature in categorical
                split = evaluate_feature(histogram, scorer, *constraints, params, steps)
                if split and (best is None or split[0] > best[0]):
                    best = (*split, feature)
        gain = best[0] - scorer.compute_score(total, bounds) if best else 0
        if gain <= 1e-10 * (best or [0])[0] or gain * steps[0] ** 2 / steps[1] < params.gamma:
            best = None
        value = scorer.compute_weight(total, bounds) * (steps[0] / steps[1] * params.learning_rate)
        priority = gain if params.grow_policy == "lossguide" else (-depth, gain)
        fields = {"rows": rows, "depth": depth, "bounds": bounds, "path": path, "children": []}
        return SimpleNamespace(**fields, best=best, priority=priority, value=np.float32(value))

    max_weight = params.max_delta_step * steps[1] / steps[0] or np.inf
    root = create_node(np.arange(len(pairs)), 0, (-max_weight, max_weight), set())
    pending, leaf_count = [root] * bool(root.best), 1
    while pending and leaf_count != params.max_leaves:
        index = max(range(len(pending)), key=lambda n: pending[n].priority)
        node, leaf_count = pending.pop(index), leaf_count + 1
        _, left_mask, feature = node.best
        goes_left = left_mask[bins[feature, node.rows]]
        child_rows = node.rows[goes_left], node.rows[~goes_left]
        child_sums = [values[rows].sum(axis=0) for rows in child_rows]
        middle = sum(scorer.compute_weight(sums, node.bounds) for sums in child_sums) / 2
        child_bounds = [(node.bounds[0], middle), (middle, node.bounds[1])]
        child_bounds = child_bounds[:: signs[feature]] if signs[feature] else [node.bounds] * 2
        for rows, bounds in zip(child_rows, child_bounds, strict=True):
            node.children.append(create_node(rows, node.depth + 1, bounds, node.path | {feature}))
        pending += [child for child in node.children if child.best]
    nodes, margins, queue = [], np.zeros(len(pairs), np.float32), [root]
    for node in queue:
        queue += node.children
        margins[node.rows] = node.value
        split = (node.best[2], node.best[1].tolist()) if node.children else (None, None)
        nodes.append((*split, node.value))
    return nodes, margins


def predict_from_json(document, columns):
    """Margins from a saved model's JSON and a dict of float columns, per the file format."""
    matrix = np.column_stack([columns[feature["name"]] for feature in document["features"]])
    margins = np.full(
        len(matrix), document.get("base_margin", document.get("base_margins")), np.float32
    )
    for tree in document["trees"]:
        left, feature = np.array(tree["left"]), np.array(tree["feature"])
        is_unbounded = np.array([threshold is None for threshold in tree["threshold"]])
        thresholds = np.array([float(threshold or 0) for threshold in tree["threshold"]])
        nodes = np.zeros(len(matrix), int)
        while left[nodes].any():
            values = matrix[np.arange(len(matrix)), feature[nodes]]
            is_below = is_unbounded[nodes] | (values < thresholds[nodes])
            goes_left = np.where(np.isnan(values), np.array(tree["missing_left"])[nodes], is_below)
            nodes = np.where(left[nodes], left[nodes] + (goes_left == 0), nodes)
        margins += np.array(tree["value"], np.float32)[nodes]
    return margins
