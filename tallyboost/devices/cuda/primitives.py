"""GPU overrides of `devices.primitives`. This is the only module that imports numba-cuda."""

import numpy as np
from numba import cuda
from numba.cuda import types

from tallyboost.devices.primitives import Array, Scalar, WorkRange

__all__ = ["ACCUMULATOR_COUNT", "cuda", "types"]

WARP_SIZE = 32
ACCUMULATOR_COUNT = 256
UNROLL_FACTOR = 8
FULL_WARP_MASK = 0xFFFFFFFF


def iter_thread_items(span: WorkRange) -> range:
    return range(cuda.grid(1), span, cuda.gridsize(1))


def iter_warp_items(span: WorkRange) -> range:
    return range(cuda.grid(1) >> 5, span, cuda.gridsize(1) >> 5)


def get_accumulator_index(span: WorkRange) -> int:
    return cuda.threadIdx.x & (ACCUMULATOR_COUNT - 1)


def atomic_add(array: Array, row: int, column: int, value: Scalar) -> Scalar:
    return cuda.atomic.add(array, (row, column), value)


def get_lane_id() -> int:
    return cuda.threadIdx.x & 31


def sync_warp() -> None:
    cuda.syncwarp(FULL_WARP_MASK)


def warp_prefix_sum(value: Scalar) -> Scalar:
    for shift in range(5):
        lower_value = cuda.shfl_up_sync(FULL_WARP_MASK, value, 1 << shift)
        if get_lane_id() >= 1 << shift:
            value += lower_value
    return value


def warp_broadcast_last(value: Scalar) -> Scalar:
    return cuda.shfl_sync(FULL_WARP_MASK, value, 31)


def warp_reduce_sum(value: Scalar) -> Scalar:
    for shift in range(5):
        value += cuda.shfl_xor_sync(FULL_WARP_MASK, value, 1 << shift)
    return value


def warp_reduce_max(value: Scalar) -> Scalar:
    for shift in range(5):
        value = max(value, cuda.shfl_xor_sync(FULL_WARP_MASK, value, 1 << shift))
    return value


def warp_add_array(target: Array, source: Array, sign: int) -> None:
    """A store blocks later loads, so each lane issues several loads before it stores."""
    sums, size = cuda.local.array(UNROLL_FACTOR, types.int64), np.uint32(len(target))
    for start in range(get_lane_id(), len(target), UNROLL_FACTOR * WARP_SIZE):
        for step in range(UNROLL_FACTOR):
            index = min(np.uint32(start + step * WARP_SIZE), np.uint32(size - 1))
            sums[step] = target[index] + sign * source[index]
        for step in range(UNROLL_FACTOR):
            if np.uint32(start + step * WARP_SIZE) < size:
                target[np.uint32(start + step * WARP_SIZE)] = sums[step]
