"""Named tuples as kernel arguments."""

import os
import re
import subprocess
import sys
from collections import Counter, namedtuple
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from tallyboost.devices.cpu.device import MIN_PARALLEL_COST, CpuDevice
from tallyboost.devices.kernel import flatten_arguments, get_argument_types
from tallyboost.devices.primitives import Array, iter_thread_items, kernel


class Affine(NamedTuple):
    scale: float
    offset: float


class Rows(NamedTuple):
    values: Array
    column: int
    affine: Affine


@kernel
def transform_grouped(span, rows, output):
    scale, offset = rows.affine
    for row in iter_thread_items(span):
        output[row] = scale * rows.values[row, rows.column] + offset


@kernel
def transform_flat(span, values, column, scale, offset, output):
    for row in iter_thread_items(span):
        output[row] = scale * values[row, column] + offset


@kernel
def copy_last_field(span, group, output):
    for index in iter_thread_items(span):
        output[index] = group.field39[index]


CACHE_SCRIPT = """
import sys
from collections import namedtuple
import numpy as np
from tallyboost.devices.cpu.device import MIN_PARALLEL_COST, CpuDevice
from tallyboost.devices.primitives import iter_thread_items, kernel

@kernel
def subtract(span, operands, output):
    for index in iter_thread_items(span):
        output[index] = operands.left - operands.right

operands, output = namedtuple("Operands", sys.argv[1:])(left=5, right=3), np.zeros(4)
with CpuDevice(2) as device:
    device.run_kernel(subtract, 4, operands, output, cost=MIN_PARALLEL_COST)
assert output.tolist() == [2] * 4
"""


@pytest.mark.parametrize("cost", [0, MIN_PARALLEL_COST], ids=["serial", "parallel"])
def test_kernel_reads_nested_groups_by_name(cost):
    with CpuDevice() as device:
        for dtype in np.int32, np.float64:
            values, output = np.arange(300, dtype=dtype).reshape(100, 3), np.zeros(100)
            rows = Rows(values, 2, Affine(0.5, 7.0))
            device.run_kernel(transform_grouped, 100, rows, output, cost=cost)
            np.testing.assert_array_equal(output, values[:, 2] / 2 + 7)


def test_group_may_have_many_fields():
    group = namedtuple("Wide", [f"field{index}" for index in range(40)])(*np.eye(40))
    output = np.zeros(40)
    with CpuDevice() as device:
        device.run_kernel(copy_last_field, 40, group, output, cost=MIN_PARALLEL_COST)
    np.testing.assert_array_equal(output, group.field39)


def test_plain_tuple_is_rejected():
    with CpuDevice() as device, pytest.raises(TypeError, match="must be a NamedTuple"):
        device.run_kernel(transform_grouped, 1, (np.zeros((1, 1)), 0), np.zeros(1))


def test_disk_cache_is_reused_and_depends_on_field_order(tmp_path):
    (tmp_path / "script.py").write_text(CACHE_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}

    def run_script(*fields):
        command = [sys.executable, tmp_path / "script.py", *fields]
        subprocess.run(command, env=environment, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*subtract*.nb[ic]")}

    files = run_script("left", "right")
    assert len(files) == 2 and run_script("left", "right") == files
    assert len(run_script("right", "left")) == 4


def test_groups_do_not_change_the_ptx_instructions(monkeypatch):
    pytest.importorskip("numba_cuda", reason="numba-cuda is not installed")
    from tallyboost.devices.cuda import compiler
    from tallyboost.devices.cuda.primitives import cuda

    hopper = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)

    def count_instructions(kernel, *args):
        kernel, args = flatten_arguments(kernel, args)
        function, signature = compiler.prepare_kernel(kernel, get_argument_types(args))
        bounds = compiler.get_launch_bounds(kernel, 256)
        ptx, _ = cuda.compile_ptx(function, signature, cc=(9, 0), launch_bounds=bounds)
        assert ".maxntid 256" in ptx and ".minnctapersm 4" in ptx
        return Counter(re.findall(r"^\t([a-z][\w.]*)", ptx, re.MULTILINE))

    values, output = np.zeros((9, 3)), np.zeros(9)
    expected = count_instructions(transform_flat, 9, values, 2, 0.5, 7.0, output)
    rows = Rows(values, 2, Affine(0.5, 7.0))
    assert count_instructions(transform_grouped, 9, rows, output) == expected
