"""Local Dask clusters for the command line. They listen only on the loopback interface."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import distributed
from dask.system import CPU_COUNT

from tallyboost.devices import get_gpu_error
from tallyboost.exceptions import TallyboostError

LOOPBACK_OPTIONS: dict[str, Any] = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "silence_logs": logging.CRITICAL,  # a job's errors are raised in the client
}
NCCL_LOOPBACK_ENV = {
    "NCCL_SOCKET_IFNAME": "=lo",  # the bootstrap, proxy and Socket transport listeners
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",  # GPUs of one host still use NVLink, PCIe or shared memory
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # its listener has a separate address, NCCL_RAS_ADDR
}


class NcclLoopbackPlugin(distributed.WorkerPlugin):
    """Sets NCCL's variables in each worker process, including a restarted one.

    LocalCUDACluster replaces the `env` argument, and an inherited variable overrides the
    `distributed.nanny.environ` configuration, so neither can do this.
    """

    def setup(self, worker: distributed.Worker) -> None:
        os.environ.update(NCCL_LOOPBACK_ENV)
        os.environ.pop("NCCL_COMM_ID", None)  # it overrides NCCL_SOCKET_IFNAME for the bootstrap


def count_gpus() -> int:
    """Return the number of GPUs that this process can use."""
    if get_gpu_error():
        return 0
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


@contextmanager
def open_local_client(workers: int = 0, gpus: int = 0) -> Iterator[distributed.Client]:
    """Start `gpus` GPU workers, or else `workers` CPU workers that divide this host's cores."""
    with _restore_environment():
        # Dask's sampling profiler would take the GIL from a job 100 times per second.
        with dask.config.set({"distributed.worker.profile.enabled": False}):
            cluster = _start_gpu_cluster(gpus) if gpus else _start_cpu_cluster(workers)
        with cluster, distributed.Client(cluster) as client:
            client.register_plugin(NcclLoopbackPlugin())
            yield client


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Dask passes variables such as OMP_NUM_THREADS to workers by setting them in this process."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _start_cpu_cluster(workers: int) -> distributed.LocalCluster:
    options = {"threads_per_worker": max(CPU_COUNT // workers, 1), **LOOPBACK_OPTIONS}
    return distributed.LocalCluster(n_workers=workers, **options)


def _start_gpu_cluster(gpus: int) -> distributed.LocalCluster:
    if gpu_error := get_gpu_error():
        raise TallyboostError(f"Cannot start GPU workers: {gpu_error}.")
    if gpus > count_gpus():
        raise TallyboostError(f"Cannot start {gpus} GPU workers on {count_gpus()} GPUs.")
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise TallyboostError(
            f"GPU workers require the cuda12 or cuda13 extra: {error}."
        ) from error
    return LocalCUDACluster(n_workers=gpus, **LOOPBACK_OPTIONS)
