import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tallyboost as tb

# Runs a serial kernel, its parallel wrapper and a decorated function.
SCRIPT = """
import numpy as np
from tallyboost.devices.cache import njit_cached
from tallyboost.devices.cpu.device import MIN_PARALLEL_COST, CpuDevice
from tallyboost.devices.primitives import iter_thread_items, kernel

@kernel
def fill_indices(span, values):
    for index in iter_thread_items(span):
        values[index] = index

@njit_cached()
def add_one(value):
    return value + 1

values = np.zeros(4)
with CpuDevice(2) as device:
    device.run_kernel(fill_indices, 4, values, cost=MIN_PARALLEL_COST)
assert add_one(values[3]) == 4
"""


def test_each_cpu_has_separate_cache_files(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run_script(**variables):
        variables |= {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_NUM_THREADS": "2"}
        subprocess.run(
            [sys.executable, tmp_path / "script.py"], env=os.environ | variables, check=True
        )
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb[ic]")}

    host_files = run_script()
    assert len(host_files) == 6  # an index and a data file for each function
    all_files = run_script(NUMBA_CPU_FEATURES="")
    assert len(all_files) == 12 and host_files.items() <= all_files.items()
    assert run_script() == all_files


def test_only_known_modules_enable_numbas_cache():
    pattern = re.compile(r"\bcache\"?(=|: )True")
    paths = Path(tb.__file__).parent.rglob("*.py")
    file_names = {path.name for path in paths if pattern.search(path.read_text())}
    assert file_names == {"cache.py", "compiler.py"}


def test_each_gpu_architecture_has_separate_cache_files(monkeypatch):
    pytest.importorskip("numba_cuda", reason="numba-cuda is not installed")
    from tallyboost.devices.cuda import compiler
    from tallyboost.objectives.link import apply_softmax

    class CacheLookupError(Exception):
        pass

    def raise_index_name(cache, *arguments):
        raise CacheLookupError(cache._cache_file._index_name)

    def get_index_name(compute_capability):
        gpu = SimpleNamespace(compute_capability=compute_capability)
        monkeypatch.setattr(compiler.cuda, "get_current_device", lambda: gpu)
        with pytest.raises(CacheLookupError) as lookup:
            compiler.load_kernel.__wrapped__(apply_softmax, (int, ("float32", 2, True)), 256, 0, 0)
        return str(lookup.value)

    monkeypatch.setattr("numba.cuda.dispatcher.CUDACache._load_overload", raise_index_name)
    assert get_index_name((9, 0)) == get_index_name((9, 0)) != get_index_name((8, 0))
