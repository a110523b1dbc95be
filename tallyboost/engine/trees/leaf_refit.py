"""Sets each leaf to a quantile of its residuals, for losses whose gradient has only a sign."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.collective.quantiles import PageIterableFactory, compute_weighted_quantiles
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.trees.node_table import (
    BEST_SPLIT,
    LEAF_VALUE,
    NODE_COUNT,
    NODE_DEPTH,
    PACKED_SPLIT,
    PARENT,
    SAVED_FIELD_COUNT,
    SUM_HESSIAN,
    NodeTable,
    get_left_child,
    get_split_feature,
)
from tallyboost.engine.trees.params import TreeParams
from tallyboost.engine.trees.tree_codec import get_breadth_first_order


def refit_leaves(
    device: Device,
    communicator: Communicator,
    table: NodeTable,
    alpha: float,
    total_weight: float,
    params: TreeParams,
    monotone_signs: np.ndarray,
    iter_residuals: PageIterableFactory,
) -> None:
    """Set the leaves of `table` to the `alpha` quantiles of `iter_residuals`, whose weights sum to
    `total_weight`, subject to `params` and the features' `monotone_signs`.

    Node indices differ between workers, so leaves are identified by breadth-first position.
    """
    node_count = table.read_counter(NODE_COUNT)
    nodes = device.to_host(table.nodes[:SAVED_FIELD_COUNT, :node_count]).copy()
    order = get_breadth_first_order(nodes[BEST_SPLIT])
    depths = device.to_host(table.nodes[NODE_DEPTH, :node_count])
    levels = np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)
    positions = np.zeros(node_count, np.uint32)
    positions[order] = np.arange(len(order))
    # Rows can be in descendants of a leaf, which best-first growth expanded and then pruned.
    parents = device.to_host(table.nodes[PARENT, :node_count])
    for node in np.setdiff1d(np.arange(node_count), order):  # parents precede their children
        positions[node] = positions[parents[node]]
    lookup = device.xp.asarray(positions)

    def iter_pages() -> Iterator[tuple[Array, Array, Array]]:
        return ((values, weights, lookup[leaves]) for values, weights, leaves in iter_residuals())

    quantiles = compute_weighted_quantiles(
        device, communicator, iter_pages, len(order), alpha, total_weight
    )
    values = np.nan_to_num(device.to_host(quantiles).astype(np.float64))[positions]
    bound = params.max_delta_step or np.inf
    values = _apply_constraints(nodes, levels, values, bound, monotone_signs)[order][positions]
    nodes[LEAF_VALUE] = (values * params.learning_rate).astype(np.float32).view(np.uint32)
    nodes[PACKED_SPLIT] = np.where(nodes[BEST_SPLIT], nodes[BEST_SPLIT], nodes[LEAF_VALUE])
    table.nodes[:SAVED_FIELD_COUNT, :node_count] = device.xp.asarray(nodes)


def _apply_constraints(
    nodes: np.ndarray, levels: list[np.ndarray], values: np.ndarray, bound: float, signs: np.ndarray
) -> np.ndarray:
    """Set internal `values` to their leaves' mean, then clip all to ±`bound` and to the midpoints
    of monotone splits, as `initialize_children` does."""
    internal_levels = [level[nodes[BEST_SPLIT, level] != 0] for level in levels]
    weights = nodes[SUM_HESSIAN].astype(np.float64)
    for parents in reversed(internal_levels):
        children = np.add.outer((0, 1), get_left_child(nodes[BEST_SPLIT, parents]))
        values[parents] = (values[children] * weights[children]).sum(axis=0) / weights[parents]
    lower, upper = np.full(len(values), -bound), np.full(len(values), bound)
    for parents in internal_levels:
        children = np.add.outer((0, 1), get_left_child(nodes[BEST_SPLIT, parents]))
        middle = values[children].clip(lower[parents], upper[parents]).mean(axis=0)
        child_signs = np.outer((-1, 1), signs[get_split_feature(nodes[BEST_SPLIT, parents])])
        lower[children] = np.where(child_signs > 0, middle, lower[parents])
        upper[children] = np.where(child_signs < 0, middle, upper[parents])
    return values.clip(lower, upper)
