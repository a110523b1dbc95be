"""Routes rows to their leaves. `cuda_traversal` has the GPU kernel for the same steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.primitives import (
    Array,
    Kernel,
    WorkRange,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.predictor.node_tables import (
    GROUP_DEPTH,
    TREES_PER_GROUP,
    FlatMatrix,
    NodeTables,
    PackedEnsemble,
    flatten_matrix,
    read_slot_key,
    to_wide_key,
    traverse_group,
)

KEYS_PER_TILE = 1 << 15  # the keys of a tile must stay in the L2 cache across groups
MAX_TRAVERSAL_TILE_ROWS = 256
HAS_DENSE_SLOTS = False
u = np.uint64


@kernel
def traverse_tiles(
    span: WorkRange,
    matrix: FlatMatrix,
    tables: NodeTables,
    result: Array,
    scratch: Array,
    tile: int,
) -> None:
    """Run `traverse_group` for every group and row of `matrix`. A work item is `tile` rows.

    `scratch` is int64 (threads, tile * slots). See `TreeTraverser.traverse` for `result`.
    """
    (source, row_stride, feature_stride), slots = matrix, tables.slot_codes
    staged, width = scratch[get_accumulator_index(span)], len(slots)
    for item in iter_thread_items(span):
        low = item * tile
        row_count = min(tile, result.shape[1] - low)
        if row_stride == 1:
            for slot in range(width):
                for row in range(row_count):
                    key = read_slot_key(source, low + row, feature_stride, slots[u(slot)])
                    staged[u(row * width + slot)] = key
        elif HAS_DENSE_SLOTS:
            for row in range(row_count):
                for side in range(width // row_stride):
                    start, first = (low + row) * row_stride, row * width + side * row_stride
                    for feature in range(row_stride):
                        staged[u(first + feature)] = to_wide_key(source[u(start + feature)], side)
        else:
            for row in range(row_count):
                for slot in range(width):
                    key = read_slot_key(source, (low + row) * row_stride, 1, slots[u(slot)])
                    staged[u(row * width + slot)] = key
        for group in range(len(tables.groups)):
            for row in range(row_count):
                traverse_group(tables, group, (staged, row * width), result, low + row)


class TreeTraverser:
    """Runs the traversal kernel of `device` over `nodes`."""

    def __init__(self, device: Device, nodes: PackedEnsemble) -> None:
        self._device, self._nodes = device, nodes
        arrays = nodes.slot_codes, nodes.table, nodes.leaf_values, nodes.groups, nodes.bitsets
        self._tables = NodeTables(*(device.xp.asarray(array, order="C") for array in arrays))
        self._step_count = TREES_PER_GROUP * int((nodes.groups[:, GROUP_DEPTH] + 1).sum())
        # By input and result dtype. Specializing on each call would add to a single row's latency.
        self._kernels: dict[tuple[np.dtype, np.dtype], Kernel] = {}

    def traverse(self, matrix: Array, result: Array) -> None:
        """Traverse the rows of `matrix`, which has keys or floats.

        `result` is float32 (outputs, rows) margins to add to, or int32 (tree slots, rows) leaves.
        """
        device, row_count, width = self._device, len(matrix), len(self._nodes.slot_codes)
        if not row_count or not self._step_count:
            return
        arguments = flatten_matrix(matrix), self._tables, result
        if device.device_type == "cuda":
            from tallyboost.predictor.cuda_traversal import launch_traversal

            launch_traversal(device, self._get_overrides(matrix, result), *arguments)
            return
        if (dtypes := (matrix.dtype, result.dtype)) not in self._kernels:
            overrides = self._get_overrides(matrix, result)
            overrides["HAS_DENSE_SLOTS"] = self._nodes.is_dense
            self._kernels[dtypes] = traverse_tiles.specialize(**overrides)
        rows_per_thread = -(-row_count // device.accumulator_count)
        tile = min(max(KEYS_PER_TILE // width, 16), MAX_TRAVERSAL_TILE_ROWS, rows_per_thread)
        scratch = np.empty((device.accumulator_count, tile * width), np.int64)
        tile_count, cost = -(-row_count // tile), tile * (self._step_count + width)
        device.run_kernel(self._kernels[dtypes], tile_count, *arguments, scratch, tile, cost=cost)

    def _get_overrides(self, matrix: Array, result: Array) -> dict[str, Any]:
        is_leaf_output = result.dtype.kind == "i"
        return self._nodes.get_specialization(matrix.dtype) | {"PREDICT_LEAVES": is_leaf_output}
