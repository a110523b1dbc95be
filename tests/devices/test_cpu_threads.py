import numpy as np
import pytest

from tallyboost.devices.cpu import device as cpu
from tallyboost.devices.cpu.compiler import compile_kernel
from tallyboost.devices.primitives import iter_thread_items, kernel


@kernel
def combine_columns(span, matrix, factor, sums):
    for row in iter_thread_items(span):
        sums[row] = factor * (matrix[row, 0] - 2 * matrix[row, 2])


def test_parallel_kernel_accepts_any_memory_layout():
    matrix = np.random.default_rng(0).integers(0, 99, (1000, 6))
    read_only = matrix.copy()
    read_only.flags.writeable = False
    layouts = matrix, np.asfortranarray(matrix), read_only, matrix[:, ::2], matrix[::-1]
    with cpu.CpuDevice() as device:
        for layout in layouts:
            sums = np.zeros(1000)
            device.run_kernel(combine_columns, 1000, layout, 0.5, sums, cost=cpu.MIN_PARALLEL_COST)
            np.testing.assert_array_equal(sums, layout[:, 0] / 2 - layout[:, 2])


def test_parallel_loop_rejects_other_argument_types():
    matrix, sums = np.zeros((9, 3), np.int64), np.zeros(9)
    run_loop = compile_kernel(combine_columns, True, (matrix, 0.5, sums))
    with pytest.raises(TypeError, match="No matching definition"):
        run_loop(2, 9, (np.asfortranarray(matrix), 0.5, sums))
