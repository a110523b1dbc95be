import contextlib
import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tallyboost.devices import get_gpu_error, open_device
from tallyboost.devices.cpu.device import CpuDevice

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Test processes share cores, so a thread that spins starves the thread that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The shared clusters mostly wait. Self-monitoring costs each worker 4% of a core.
IDLE_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def pytest_addoption(parser):
    parser.addoption(
        "--exact-allocations",
        action="store_true",
        help="give each GPU array an allocation of its own, so compute-sanitizer sees overruns",
    )


def pytest_configure(config):
    if config.getoption("--exact-allocations"):
        import cupy

        class Unpooled(cupy.cuda.MemoryPool):
            def malloc(self, size):
                return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

        cupy.cuda.MemoryPool = Unpooled


def pytest_collection_modifyitems(items):
    if gpu_error := get_gpu_error():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"no GPU: {gpu_error}"))
    else:  # it sizes shared memory by a constant that some tests lower
        import tallyboost.engine.trees.partitioner.cuda  # noqa: F401

        with contextlib.suppress(ImportError):  # so that it reads even small files
            import pylibcudf  # noqa: F401


@pytest.fixture(autouse=True, scope="module")
def freeze_gc():
    """Numba keeps millions of objects, which would make each full collection take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture
def two_memories(device_type, monkeypatch):
    """On a CPU, the host's memory stands in for a GPU's too, so that all three tiers are used."""
    monkeypatch.setattr(CpuDevice, "has_device_memory", True)
    monkeypatch.setattr(CpuDevice, "get_free_bytes", lambda self: 1 << 32, raising=False)
    return device_type


@pytest.fixture
def device(device_type):
    with open_device(device_type) as opened:
        yield opened


@pytest.fixture(scope="session")
def clusters():
    """`clusters(n)` is a client of n worker processes, which is never the current client."""
    from functools import cache

    import dask
    import distributed  # noqa: F401 (or undoing IDLE_CONFIG would remove all its settings)
    from support import start_cpu_cluster

    def start_cluster(worker_count):
        with dask.config.set(IDLE_CONFIG):
            return exit_stack.enter_context(start_cpu_cluster(worker_count))

    with contextlib.ExitStack() as exit_stack:
        yield cache(start_cluster)


@pytest.fixture(scope="session")
def public_data():
    if not (directory := os.environ.get("TALLYBOOST_DATA")):
        pytest.skip("the public datasets are absent; set TALLYBOOST_DATA to their directory")
    return Path(directory)
