"""The row-independent tables of TreeSHAP.

On the path to a leaf, let z be the fraction of cover that passes all splits on one feature, and let
o be 1 if the row also passes them. The leaf contributes to that feature's Shapley value its value
times

    (o - z) * integral from 0 to 1 of the product, over the other features, of z (1 - t) + o t.

The product is a polynomial, so Gauss-Legendre quadrature with half as many points as a path has
features is exact. Each edge replaces its feature's factor, and is credited with the change in (o -
z) / factor, times the sum of the products of the leaves below it.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices.cache import njit_cached
from tallyboost.exceptions import TallyboostError
from tallyboost.model.tree import TreeEnsemble
from tallyboost.predictor.node_tables import PackedEnsemble

QUADRATURE_POINTS = 4  # per pass over the trees; the kernels assume 4
MAX_SHAP_DEPTH = 256
# An event enters or exits an edge. Its previous level is that of its feature's last edge, or 0.
EVENT_TYPE, EVENT_EDGE, EVENT_LEVEL, EVENT_PREVIOUS_LEVEL = range(4)
EVENT_SIDE, EVENT_SPLIT, EVENT_COLUMN = range(4, 7)
ENTER_EDGE, EXIT_EDGE, VISIT_LEAF = range(3)
# An edge's coefficients, for a row that passes it, that first fails here, or that failed earlier.
PASS_RATIO, FAIL_RATIO, PASS_CREDIT, FAIL_CREDIT, COVER_FRACTION, EDGE_VALUE = 0, 4, 8, 12, 16, 17


class ShapPaths:
    """The int64 (events, 7) `events` and float32 (passes, nodes, 18) `coefficients` of trees."""

    def __init__(self, ensemble: TreeEnsemble, nodes: PackedEnsemble) -> None:
        self.max_depth = max((tree.depth for tree in ensemble.trees), default=0)
        if self.max_depth > MAX_SHAP_DEPTH:
            raise TallyboostError(
                f"Contributions need trees of depth {MAX_SHAP_DEPTH} or less, not {self.max_depth}."
            )
        output_count = ensemble.objective.output_count
        tree_starts = np.cumsum(nodes.node_counts) - nodes.node_counts
        left, feature, value = map(ensemble.concat_field, ("left", "feature", "value"))
        cover = ensemble.concat_field("cover").clip(0, 1e300)
        events, self.tree_offsets, fractions, max_features = _trace_paths(
            left, feature, cover, tree_starts, self.max_depth
        )
        fraction, prior, root_fraction = fractions
        output = ensemble.get_output_index(np.arange(len(tree_starts))).repeat(nodes.node_counts)
        self.expected_values = np.bincount(
            output, value * root_fraction * (left == 0), output_count
        )

        splits = events[:, EVENT_SPLIT]
        sources = ensemble.source_indices[feature[splits]]
        columns = output[splits] * (len(ensemble.schema.features) + 1) + sources
        self.column_indices, events[:, EVENT_COLUMN] = np.unique(columns, return_inverse=True)
        events[:, EVENT_SPLIT], self.events = nodes.node_indices[splits], events

        pass_count = max(-(-max_features // (2 * QUADRATURE_POINTS)), 1)
        points, weights = np.polynomial.legendre.leggauss(pass_count * QUADRATURE_POINTS)
        self.coefficients = np.empty((pass_count, len(left), EDGE_VALUE + 1), np.float32)
        self.coefficients[:, :, COVER_FRACTION] = fraction
        self.coefficients[:, :, EDGE_VALUE] = value
        current = prior * fraction
        for index, (t, weight) in enumerate(zip((points + 1) / 2, weights / 2, strict=True)):
            pass_index, point = divmod(index, QUADRATURE_POINTS)
            view = self.coefficients[pass_index, :, point:]
            old, new = prior * (1 - t) + t, current * (1 - t) + t
            view[:, PASS_RATIO], view[:, FAIL_RATIO] = new / old, current * (1 - t) / old
            view[:, PASS_CREDIT] = weight * ((1 - current) / new - (1 - prior) / old)
            view[:, FAIL_CREDIT] = weight * (-1 / (1 - t) - (1 - prior) / old)


@njit_cached(nogil=True)
def _trace_paths(
    left: np.ndarray, feature: np.ndarray, cover: np.ndarray, tree_starts: np.ndarray, depth: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Traverse each tree depth first.

    Returns the events; each tree's first event index; for each edge, its fraction of its parent's
    cover, its feature's z before it, and its fraction of the root's cover; and the maximum number
    of features on a path.
    """
    events = np.zeros((3 * (len(left) - len(tree_starts)) // 2, EVENT_COLUMN + 1), np.int64)
    starts, fractions = np.zeros(len(tree_starts) + 1, np.int64), np.ones((3, len(left)))
    path = np.zeros((4, depth + 1), np.int64)
    node, next_side, entry_event, feature_counts = path[0], path[1], path[2], path[3]
    count, max_features = 0, 0
    for tree, first in enumerate(tree_starts):
        level, node[0], next_side[0] = 0, first, 0
        while level >= 0:
            parent, side = node[level], next_side[level]
            if side == 2 or left[parent] == 0:
                if level and side:
                    for field in range(EVENT_COLUMN):
                        events[count, field] = events[entry_event[level], field]
                    events[count, EVENT_TYPE], count = EXIT_EDGE, count + 1
                level -= 1
                continue
            child, prior = first + left[parent] + side, level
            while prior and feature[node[prior - 1]] != feature[parent]:
                prior -= 1
            total_cover = cover[child - side] + cover[child - side + 1]
            fractions[0, child] = cover[child] / total_cover if total_cover else 0.5
            fractions[1, child] = fractions[0, node[prior]] * fractions[1, node[prior]]
            fractions[2, child] = fractions[0, child] * fractions[2, parent]
            next_side[level], level = side + 1, level + 1
            node[level], next_side[level], entry_event[level] = child, 0, count
            feature_counts[level] = feature_counts[level - 1] + (prior == 0)
            event, max_features = events[count], max(max_features, feature_counts[level])
            event[EVENT_TYPE] = ENTER_EDGE if left[child] else VISIT_LEAF
            event[EVENT_EDGE], event[EVENT_SPLIT], event[EVENT_SIDE] = child, parent, side
            event[EVENT_LEVEL], event[EVENT_PREVIOUS_LEVEL] = level, prior
            count += 1
        starts[tree + 1] = count
    return events[:count], starts, fractions, max_features
