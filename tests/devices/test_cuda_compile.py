"""Every GPU kernel compiles, with the types that real jobs pass it. No GPU is needed."""

import importlib
import pkgutil
import tempfile
from types import SimpleNamespace

import linear_support
import numpy as np
import objective_support
import prediction_support
import pytest
import tree_support
from support import make_table

import tallyboost as tb
from tallyboost.collective import bit_packing
from tallyboost.devices.cpu.device import CpuDevice
from tallyboost.devices.kernel import flatten_arguments, get_argument_types
from tallyboost.devices.primitives import Kernel
from tallyboost.engine.dataset.row_hash import reseed_row_hashes
from tallyboost.engine.trees import voting
from tallyboost.engine.trees.histogram import cpu as cpu_histograms
from tallyboost.engine.trees.partitioner import cpu as cpu_partitioner
from tallyboost.params.definitions import Params

pytest.importorskip("numba_cuda", reason="numba-cuda is not installed")

from tallyboost.devices.cuda import compiler, sort
from tallyboost.devices.cuda.primitives import cuda
from tallyboost.engine.trees.histogram.cuda import CudaHistogramBuilder

CPU_ONLY = {
    k.function
    for k in (
        cpu_partitioner.unpack_splits,
        cpu_partitioner.partition_rows_cpu,
        cpu_histograms.build_histograms_cpu,
    )
}
CUPY_MODULES = ("tallyboost.devices.cuda.device", "tallyboost.collective.nccl")


def collect_kernels():
    names = [module.name for module in pkgutil.walk_packages(tb.__path__, "tallyboost.")]
    modules = [importlib.import_module(name) for name in names if name not in CUPY_MODULES]
    return {
        v.function for module in modules for v in vars(module).values() if isinstance(v, Kernel)
    }


def record_calls(monkeypatch):
    """Run jobs on the CPU, recording each kernel with its argument types and block size."""
    calls, run = set(), CpuDevice.run_kernel

    def record_and_run(self, kernel, count, *args, cost=1):
        record_launch(kernel, None, 256, 0, 0, *args)
        run(self, kernel, count, *args, cost=cost)

    def record_launch(kernel, grid, block_size, shared_bytes, *args):
        kernel, args = flatten_arguments(kernel, args)
        calls.add((kernel, get_argument_types(args), block_size))

    monkeypatch.setattr(CpuDevice, "run_kernel", record_and_run)
    table = make_table(9000, 12, task="ranking", query_rows=1000)
    table = table.append_column("wide", table["f0"].cast("float64"))
    table = table.append_column("few", table["qid"].cast("string"))
    table = table.append_column("many", [np.arange(9000).astype(str)])
    table = table.append_column("position", [np.arange(9000) % 9])
    basic = {"features": ["f0", "f1"], "max_bin": 1000, "max_depth": 17, "subsample": 1}
    constrained = {"max_leaves": 9, "min_child_samples": 9, "max_delta_step": 1, "subsample": 0.1}
    constrained |= {
        "sampling_method": "gradient_based",
        "colsample_bytree": 0.9,
        "host_memory": "2MB",
    }
    with tempfile.TemporaryDirectory() as directory:
        for options in [basic, constrained | {"position": "position", "checkpoint": directory}]:
            options |= {"group": "qid", "valid": table, "n_estimators": 1, "device": "cpu"}
            tb.train([table[:5000], table[5000:]], "label", **options).predict(table)
    with CpuDevice() as device:
        device.sm_count, device.launch_kernel = 100, record_launch
        values = np.arange(100)
        packed = bit_packing.pack_columns(device, values[None], 0, 9)
        bit_packing.unpack_columns(device, packed, values[None], 0, 9, add=True)
        device.run_kernel(sort.pack_row_keys, 100, values.astype(np.int32).reshape(4, 25), values)
        old_hashes, hashes = np.zeros((2, 100), np.uint32)
        device.run_kernel(reseed_row_hashes, 100, old_hashes, 0, 1, hashes)
        objective_support.run_objective_kernels(device)
        prediction_support.run_prediction_kernels(device)
        linear_support.run_linear_kernels(device)
        tree_support.check_growth(
            device, tree_support.make_problem(9000, 12, max_bin=3), round_count=1
        )
        for max_bin, rows, options in [(255, 100, constrained), (1000, 40_000, {"max_depth": 17})]:
            problem = tree_support.make_problem(rows, 3, max_bin=max_bin)
            params, is_categorical = Params.from_kwargs(options), max_bin == 255
            grower, pages, _ = tree_support.make_grower(
                device, problem, params, [0, rows], is_categorical
            )
            grower.grow_trees(1, "exact")
            evaluator = grower.evaluator
            evaluator.scores[0, 0] = voting.UNEVALUATED_SCORE
            bounds = np.full((1, evaluator.feature_count), np.inf)
            grower.voting_evaluator.evaluate_remaining_candidates(bounds)
            histograms = evaluator.node_table, evaluator.pool, evaluator.offsets, is_categorical
            builder = CudaHistogramBuilder(
                device, *histograms, rows, pages[0].column_major_bins.dtype
            )
            page = vars(pages[0]) | {"gradient_pairs": pages[0].gradient_pairs[0]}
            builder.select_rows(page, False, False)
            builder.build_histograms(page, 1, False, False, True, False)
    return {call for call in calls if call[0].function not in CPU_ONLY}


def test_every_kernel_compiles_for_the_gpu(monkeypatch):
    calls = record_calls(monkeypatch)
    assert {kernel.function for kernel, *_ in calls} == collect_kernels() - CPU_ONLY
    # Device functions query the current GPU, even if the caller specifies a compute capability.
    hopper = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    for kernel, types, block_size in calls:
        bounds = compiler.get_launch_bounds(kernel, block_size)
        function, signature = compiler.prepare_kernel(kernel, types)
        ptx, _ = cuda.compile_ptx(function, signature, cc=(9, 0), launch_bounds=bounds)
        assert ".entry" in ptx
