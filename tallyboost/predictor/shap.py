"""Exact path-dependent TreeSHAP. `shap_paths` describes the algorithm.

Every row processes the same sequence of events, so rows map to SIMD lanes or warp lanes.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
)
from tallyboost.model.tree import TreeEnsemble
from tallyboost.predictor.node_tables import (
    FlatMatrix,
    PackedEnsemble,
    flatten_matrix,
    is_right_branch,
    load_node,
    read_slot_key,
)
from tallyboost.predictor.shap_paths import (
    COVER_FRACTION,
    EDGE_VALUE,
    ENTER_EDGE,
    EVENT_COLUMN,
    EVENT_EDGE,
    EVENT_LEVEL,
    EVENT_PREVIOUS_LEVEL,
    EVENT_SIDE,
    EVENT_SPLIT,
    EVENT_TYPE,
    EXIT_EDGE,
    FAIL_CREDIT,
    FAIL_RATIO,
    PASS_CREDIT,
    PASS_RATIO,
    VISIT_LEAF,
    ShapPaths,
)

SHAP_CPU_TILE_ROWS, SHAP_GPU_TILE_ROWS = 128, 32
# The offsets of the stack's fields for one level and row, then their count.
STACK_PRODUCTS, STACK_SUMS, STACK_PASSED, STACK_FIELDS = 0, 4, 8, 9
SHAP_GPU_WARP_COUNT = 8192  # with fewer tiles than this, the trees are also divided among warps
SHAP_BATCH_ELEMENTS = 1 << 24
Vec4 = tuple[Scalar, Scalar, Scalar, Scalar]  # a value for each quadrature point
u, f32 = np.uint64, np.float32


def get_shap_tile_size() -> int:
    """Return the rows per tile on the device that this is compiled for."""
    return SHAP_CPU_TILE_ROWS if WARP_SIZE == 1 else SHAP_GPU_TILE_ROWS


def get_lane_rows(row_count: int) -> range:
    """Return this lane's part of `row_count` rows. On a GPU the one-row loop is compiled away."""
    first = np.int64(get_lane_id())
    return range(first, row_count if WARP_SIZE == 1 else first + 1)


def load_vec4(array: Array, start: Scalar, stride: int) -> Vec4:
    """Load four values of `array` from `start`, `stride` apart."""
    first, second = array[u(start)], array[u(start + stride)]
    return first, second, array[u(start + 2 * stride)], array[u(start + 3 * stride)]


def store_vec4(stack: Array, start: Scalar, values: Vec4) -> None:
    """Store four `values` in `stack` from `start`, one tile apart."""
    tile = get_shap_tile_size()
    stack[u(start)], stack[u(start + tile)] = values[0], values[1]
    stack[u(start + 2 * tile)], stack[u(start + 3 * tile)] = values[2], values[3]


def broadcast_vec4(value: Scalar) -> Vec4:
    return value, value, value, value


def multiply_vec4(a: Vec4, b: Vec4) -> Vec4:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


def select_vec4(flag: Scalar, a: Vec4, b: Vec4) -> Vec4:
    """Return `a` if `flag`, else `b`, element by element to avoid a branch."""
    first, second = a[0] if flag else b[0], a[1] if flag else b[1]
    return first, second, a[2] if flag else b[2], a[3] if flag else b[3]


def compute_products(stack: Array, top: Scalar, prior: Scalar, ratios: tuple) -> Vec4:
    """Return a row's products after the edge into the level at offset `top` of `stack`.

    `prior` is the offset of the previous edge on the same feature. `ratios` has the edge's
    PASS_RATIO, FAIL_RATIO and COVER_FRACTION.
    """
    tile, (passing, failing, fraction) = get_shap_tile_size(), ratios
    ratio = select_vec4(
        stack[u(prior + STACK_PASSED * tile)] > 0, failing, broadcast_vec4(fraction)
    )
    ratio = select_vec4(stack[u(top + STACK_PASSED * tile)] > 0, passing, ratio)
    return multiply_vec4(
        load_vec4(stack, top + (STACK_PRODUCTS - STACK_FIELDS) * tile, tile), ratio
    )


def propagate_sums(
    stack: Array, top: Scalar, prior: Scalar, credits: tuple[Vec4, Vec4], sums: Vec4
) -> Scalar:
    """Add the `sums` below an edge to its parent level, and return the edge's contribution.

    `credits` has the edge's PASS_CREDIT and FAIL_CREDIT. See `compute_products` for the rest.
    """
    tile = get_shap_tile_size()
    passed = stack[u(top + STACK_PASSED * tile)] > 0
    a, b, c, d = multiply_vec4(sums, select_vec4(passed, credits[0], credits[1]))
    total = (a + b + c + d) * stack[u(prior + STACK_PASSED * tile)]
    parent = top + (STACK_SUMS - STACK_FIELDS) * tile
    a, b, c, d = load_vec4(stack, parent, tile)
    store_vec4(stack, parent, (a + sums[0], b + sums[1], c + sums[2], d + sums[3]))
    return total


@kernel
def stage_keys(span: WorkRange, matrix: FlatMatrix, slots: Array, keys: Array) -> None:
    """Fill int64 (slots, rows) `keys` from `matrix`, for the int32 slot codes `slots`."""
    source, row_stride, stride = matrix
    for row in iter_thread_items(span):
        for slot in range(len(slots)):
            keys[slot, u(row)] = read_slot_key(source, row * row_stride, stride, slots[slot])


@warp_kernel
def accumulate_shap_values(
    span: WorkRange,
    keys: Array,
    table: Array,
    bitsets: Array,
    events: Array,
    coefficients: Array,
    starts: Array,
    stacks: Array,
    totals: Array,
) -> None:
    """Add one quadrature pass to float64 (parts, columns, rows) `totals`.

    A work item is a tile of rows and a part of the trees, whose int64 event offsets are `starts`.
    `keys` is int64 (slots, rows), `table` and `bitsets` are from `PackedEnsemble`, `events` and
    `coefficients` are from `ShapPaths`, and `stacks` is float32 (items, stack size) scratch. Each
    lane accesses only its rows.
    """
    tile, part_count = get_shap_tile_size(), len(starts) - 1
    for item in iter_warp_items(span):
        stack, part, low = stacks[item], item % part_count, item // part_count * tile
        row_count = min(tile, keys.shape[1] - low)
        if get_lane_id() >= row_count:
            continue
        for row in get_lane_rows(row_count):
            store_vec4(stack, STACK_PRODUCTS * tile + row, broadcast_vec4(f32(1)))
            store_vec4(stack, STACK_SUMS * tile + row, broadcast_vec4(f32(0)))
            stack[u(STACK_PASSED * tile + row)] = 1
        for index in range(starts[part], starts[part + 1]):
            event = events[u(index)]
            event_type, side = event[EVENT_TYPE], event[EVENT_SIDE]
            edge = coefficients[u(event[EVENT_EDGE])]
            top = event[EVENT_LEVEL] * STACK_FIELDS * tile
            prior = event[EVENT_PREVIOUS_LEVEL] * STACK_FIELDS * tile
            out, value = totals[u(part), u(event[EVENT_COLUMN])], broadcast_vec4(edge[EDGE_VALUE])
            passing, failing = load_vec4(edge, PASS_RATIO, 1), load_vec4(edge, FAIL_RATIO, 1)
            ratios = passing, failing, edge[COVER_FRACTION]
            credits = load_vec4(edge, PASS_CREDIT, 1), load_vec4(edge, FAIL_CREDIT, 1)
            if event_type != EXIT_EDGE:
                limit, slot, is_categorical, _ = load_node(table, event[EVENT_SPLIT])
                for row in get_lane_rows(row_count):
                    right = is_right_branch(
                        keys[u(slot), u(low + row)], limit, is_categorical, bitsets
                    )
                    passed = stack[u(prior + STACK_PASSED * tile + row)]
                    stack[u(top + STACK_PASSED * tile + row)] = passed if right == side else f32(0)
            if event_type == ENTER_EDGE:
                for row in get_lane_rows(row_count):
                    products = compute_products(stack, top + row, prior + row, ratios)
                    store_vec4(stack, top + row, products)
                    store_vec4(stack, top + STACK_SUMS * tile + row, broadcast_vec4(f32(0)))
            elif event_type == VISIT_LEAF:
                for row in get_lane_rows(row_count):
                    products = compute_products(stack, top + row, prior + row, ratios)
                    sums = multiply_vec4(products, value)
                    out[u(low + row)] += propagate_sums(
                        stack, top + row, prior + row, credits, sums
                    )
            else:
                for row in get_lane_rows(row_count):
                    sums = load_vec4(stack, top + STACK_SUMS * tile + row, tile)
                    out[u(low + row)] += propagate_sums(
                        stack, top + row, prior + row, credits, sums
                    )


class TreeExplainer:
    """Computes the SHAP values of `ensemble`, packed as `nodes`, on `device`."""

    def __init__(self, device: Device, ensemble: TreeEnsemble, nodes: PackedEnsemble) -> None:
        self._device, self._nodes, self._paths = device, nodes, ShapPaths(ensemble, nodes)
        self._shape = ensemble.objective.output_count, len(ensemble.schema.features) + 1
        paths, xp = self._paths, device.xp
        self._slot_codes = xp.asarray(nodes.slot_codes)
        self._columns = xp.asarray(paths.column_indices)
        self._expected_values = xp.asarray(paths.expected_values)
        self._tables = [xp.asarray(array) for array in (nodes.table, nodes.bitsets, paths.events)]
        self._passes = [xp.asarray(coefficients) for coefficients in paths.coefficients]
        device.synchronize()  # later calls may use other streams

    def compute_contributions(self, matrix: Array, margins: Array) -> Array:
        """Return float32 (rows, outputs, features + 1) for `matrix` and the initial `margins`."""
        xp, row_count = self._device.xp, len(matrix)
        result = xp.zeros((row_count, *self._shape), np.float32)
        result[:, :, -1] = margins.T + self._expected_values
        if not len(self._columns):
            return result
        stack_width = STACK_FIELDS * (self._paths.max_depth + 1) // 2
        row_width = max(len(self._slot_codes), len(self._columns), stack_width)
        tile_count = SHAP_BATCH_ELEMENTS // row_width // SHAP_CPU_TILE_ROWS
        batch_rows = max(tile_count, self._device.thread_count) * SHAP_CPU_TILE_ROWS
        for low in range(0, row_count, batch_rows):
            part = result[low : low + batch_rows]
            totals = self._compute_totals(xp.ascontiguousarray(matrix[low : low + batch_rows]))
            part.reshape(len(part), -1)[:, self._columns] = totals.T.astype(np.float32)
        return result

    def _compute_totals(self, matrix: Array) -> Array:
        device, xp, paths, row_count = self._device, self._device.xp, self._paths, len(matrix)
        overrides, width = self._nodes.get_specialization(matrix.dtype), len(self._slot_codes)
        keys = xp.empty((width, row_count), np.int64)
        staging_args = flatten_matrix(matrix), self._slot_codes, keys
        device.run_kernel(stage_keys.specialize(**overrides), row_count, *staging_args, cost=width)

        tile = SHAP_GPU_TILE_ROWS if device.is_simt else SHAP_CPU_TILE_ROWS
        tile_count, tree_count = -(-row_count // tile), len(paths.tree_offsets) - 1
        max_parts = 4 * SHAP_BATCH_ELEMENTS // (row_count * len(self._columns))
        part_count = min(SHAP_GPU_WARP_COUNT // tile_count, max_parts, tree_count)
        part_count = max(part_count, 1) if device.is_simt else 1
        first_trees = np.arange(part_count + 1) * tree_count // part_count
        starts = xp.asarray(paths.tree_offsets[first_trees])
        stack_size = (paths.max_depth + 1) * STACK_FIELDS * tile
        stacks = xp.empty((tile_count * part_count, stack_size), np.float32)
        totals = xp.zeros((part_count, len(self._columns), row_count), np.float64)
        specialized, cost = accumulate_shap_values.specialize(**overrides), tile * len(paths.events)
        for coefficients in self._passes:
            arguments = keys, *self._tables, coefficients, starts, stacks, totals
            device.run_kernel(specialized, tile_count * part_count, *arguments, cost=cost)
        return totals.sum(axis=0)
