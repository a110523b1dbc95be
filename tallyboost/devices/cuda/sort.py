"""Sorts the rows of a matrix on a GPU. CuPy uses its fast radix sort only for a flat array."""

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array, WorkRange, iter_thread_items, kernel

MIN_PER_ROW_SORT_LENGTH = 1 << 16  # from this length, rows of int64 sort faster one at a time


@kernel
def pack_row_keys(span: WorkRange, matrix: Array, packed: Array) -> None:
    """Write each value of the int32 (rows, width) `matrix` to int64 (rows * width,) `packed`.

    The row index is added to the high half, so that one flat radix sort sorts every row.
    """
    width = matrix.shape[1]
    for index in iter_thread_items(span):
        row = index // width
        packed[index] = (row << 32) + matrix[row, index - row * width]


def sort_rows(device: Device, matrix: Array) -> Array:
    """Implement `Device.sort_rows` for `matrix` on the GPU `device`."""
    if matrix.dtype == np.int32:
        packed = _pack_keys(device, matrix)
        packed.sort()
        return packed.view(np.int32).reshape(len(matrix), -1)[:, ::2]
    if matrix.shape[1] < MIN_PER_ROW_SORT_LENGTH:
        return device.xp.take_along_axis(matrix, argsort_rows(device, matrix), axis=1)
    for row in matrix:
        row.sort()
    return matrix


def argsort_rows(device: Device, matrix: Array) -> Array:
    """Implement `Device.argsort_rows` for `matrix` on the GPU `device`."""
    width = matrix.shape[1]
    if matrix.dtype == np.int32:
        return (_pack_keys(device, matrix).argsort() % width).reshape(matrix.shape)
    # Sort all the values together, and then, stably, by row.
    order = matrix.ravel().argsort()
    order = order[(order // width).astype(np.int32).argsort()]
    return (order % width).reshape(matrix.shape)


def _pack_keys(device: Device, matrix: Array) -> Array:
    packed = device.xp.empty(matrix.size, np.int64)
    device.run_kernel(pack_row_keys, matrix.size, matrix, packed)
    return packed
