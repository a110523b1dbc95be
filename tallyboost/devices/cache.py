"""Gives each compilation target separate files in Numba's disk cache.

Numba's index distinguishes targets, but numbers its data files without a lock. If two machines that
share the cache compile one function concurrently, one's index entry can point at the other's code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from llvmlite import binding as llvm

from tallyboost.devices.kernel import compute_repr_digest
from tallyboost.devices.primitives import Function


def add_target_suffix(function: Function, target: object) -> Function:
    """Append a digest of `target` to `__qualname__`, from which Numba names the cache files."""
    function.__qualname__ += "_" + compute_repr_digest(numba.__version__, target)
    return function


@functools.cache
def _describe_cpu_target() -> tuple[object, ...]:
    """Return all that determines the CPU for which Numba generates code."""
    config = numba.config
    name, features = config.CPU_NAME or llvm.get_host_cpu_name(), config.CPU_FEATURES
    if features is None:
        with suppress(RuntimeError):  # LLVM cannot list them on every platform
            features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), name, features, config.ENABLE_AVX


def njit_cached(*signature: Any, **options: Any) -> Callable[[Function], Any]:
    """`numba.njit(*signature, cache=True, **options)`, with separate cache files per CPU type."""
    decorator = numba.njit(*signature, cache=True, **options)
    return lambda function: decorator(add_target_suffix(function, _describe_cpu_target()))
