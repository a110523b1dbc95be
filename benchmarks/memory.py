"""Measures memory use, and isolates each measured job in a new process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil


def get_used_bytes(device: str) -> int:
    """Return this process's resident bytes if `device` is "cpu", else the GPU's used bytes."""
    if device == "cpu":
        return psutil.Process().memory_info().rss
    import cupy

    free, total = cupy.cuda.Device().mem_info
    return total - free


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)`, called in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
