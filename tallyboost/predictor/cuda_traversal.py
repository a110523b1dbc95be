"""Tree traversal on a GPU: one thread per row, with the most-read slots in shared memory.

The layout is [slot][thread], so there are no bank conflicts whichever slots the lanes of a warp
read. No thread reads another's keys, so no synchronization is needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.cuda.primitives import cuda, types
from tallyboost.devices.primitives import Array, Scalar, kernel
from tallyboost.predictor.node_tables import FlatMatrix, NodeTables, read_slot_key, traverse_group

if TYPE_CHECKING:
    from tallyboost.devices.cuda.device import CudaDevice

# Large blocks mean few per multiprocessor, so their tree groups stay in its L1 cache.
TRAVERSAL_THREADS = 512
SHARED_KEY_WORDS = 16_384  # 64 KB, available to a block on every GPU since Volta
IS_32_BIT = ALL_SLOTS_CACHED = False
u32 = np.uint32


def get_cached_slot_count(is_32_bit: bool) -> int:
    """Return how many slots per thread fit in shared memory, for 32-bit keys if `is_32_bit`."""
    return SHARED_KEY_WORDS // TRAVERSAL_THREADS // (1 if is_32_bit else 2)


def load_cached_key(row: tuple, slot: Scalar) -> Scalar:
    """Return the int64 key of `slot` for `row`, from shared memory if it is cached."""
    cache, source, start, feature_stride, slots = row
    if not ALL_SLOTS_CACHED and slot >= get_cached_slot_count(IS_32_BIT):
        return read_slot_key(source, start, feature_stride, slots[u32(slot)])
    index = u32(slot * TRAVERSAL_THREADS + cuda.threadIdx.x)
    key = np.int64(cache[index]) << 32
    return key if IS_32_BIT else key | np.int64(u32(cache[u32(index + SHARED_KEY_WORDS // 2)]))


@kernel
def traverse_rows(matrix: FlatMatrix, tables: NodeTables, result: Array) -> None:
    """Run `traverse_group` for each group and row of `matrix`. See `TreeTraverser.traverse`."""
    (source, row_stride, feature_stride), slots = matrix, tables.slot_codes
    cache = cuda.shared.array(0, types.int32)
    row = np.int64(cuda.blockIdx.x) * TRAVERSAL_THREADS + cuda.threadIdx.x
    if row < result.shape[1]:
        start = row * row_stride
        for slot in range(min(len(slots), get_cached_slot_count(IS_32_BIT))):
            key = read_slot_key(source, start, feature_stride, slots[u32(slot)])
            index = u32(slot * TRAVERSAL_THREADS + cuda.threadIdx.x)
            cache[index] = np.int32(key >> 32)
            if not IS_32_BIT:
                cache[u32(index + SHARED_KEY_WORDS // 2)] = np.int32(key)
        row_keys = cache, source, start, feature_stride, slots
        for group in range(len(tables.groups)):
            traverse_group(tables, group, row_keys, result, row)


def launch_traversal(
    device: Device, overrides: dict[str, Any], matrix: FlatMatrix, tables: NodeTables, result: Array
) -> None:
    """Launch `traverse_rows(matrix, tables, result)` with `overrides` on the GPU `device`."""
    all_cached = len(tables.slot_codes) <= get_cached_slot_count(overrides["IS_32_BIT"])
    overrides = overrides | {"load_key": load_cached_key, "ALL_SLOTS_CACHED": all_cached}
    grid = -(-result.shape[1] // TRAVERSAL_THREADS), 1
    config = traverse_rows.specialize(**overrides), grid, TRAVERSAL_THREADS, 4 * SHARED_KEY_WORDS
    cast("CudaDevice", device).launch_kernel(*config, matrix, tables, result)
