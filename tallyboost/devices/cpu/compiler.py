"""Compiles kernels with Numba, for one thread or for its thread pool.

The threads call a kernel by its address. If a parallel loop named the kernel, LLVM would optimize
it again for each of the loop's wrappers, which adds about 50% to the compilation time.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba import types

from tallyboost.devices.cache import njit_cached
from tallyboost.devices.cpu import _compat
from tallyboost.devices.cpu._compat import call_address
from tallyboost.devices.cpu.intrinsics import llvm_prefetch
from tallyboost.devices.kernel import KernelBinder, clone_function, compute_repr_digest
from tallyboost.devices.primitives import Function, Kernel

# Kernels never allocate, and without reference counts an array is passed to a callee at no cost.
_OPTIONS = dict(
    nogil=True, error_model="numpy", **_compat.NO_C_WRAPPER, **_compat.NO_REFERENCE_COUNTS
)

_binder = KernelBinder(
    functools.partial(numba.njit, forceinline=True, **_OPTIONS, **_compat.NO_PYTHON_WRAPPER),
    {"prefetch": llvm_prefetch},
)
_compiled_kernels: dict[tuple[object, ...], Function] = {}


def compile_kernel(kernel: Kernel, is_parallel: bool, args: tuple[Any, ...]) -> Function:
    """Return `kernel` compiled for the types of the flat `args`.

    The result takes `(thread_count, item_count, args)` if `is_parallel`, else `(span, *args)`.
    """
    # `numba.typeof` is slow, so the key consists of the properties that determine its result.
    traits = [(a.dtype, a.ndim, a.flags.num) if hasattr(a, "dtype") else type(a) for a in args]
    key = kernel, is_parallel, *traits
    function = _compiled_kernels.get(key)
    if function is None:
        argument_types = numba.typeof(args)
        function = _create_dispatcher(kernel, argument_types)
        if is_parallel:
            signature = _compat.WORK_RANGE_TYPE, *argument_types
            address = _compat.compile_to_address(function, signature)
            function = functools.partial(_compile_parallel_loop(argument_types), address)
        _compiled_kernels[key] = function
    return function


@functools.cache
def _create_dispatcher(kernel: Kernel, argument_types: types.BaseTuple) -> Function:
    return njit_cached(**_OPTIONS)(_binder.bind_kernel(kernel, str(argument_types)))


def _run_parallel_loop(address: int, thread_count: int, count: int, args: tuple[Any, ...]) -> None:
    for index in numba.prange(thread_count):
        call_address(address, (np.int64(index), thread_count, count), args)


@functools.cache
def _compile_parallel_loop(argument_types: types.BaseTuple) -> Function:
    """The explicit signature rejects other types, which the code at an address cannot check."""
    signature = types.void(types.intp, types.int64, types.int64, argument_types)
    suffix = "_" + compute_repr_digest(str(argument_types))  # one cache file per signature
    jit = njit_cached(signature, nogil=True, parallel=True, **_compat.NO_C_WRAPPER)
    return jit(clone_function(_run_parallel_loop, {}, suffix))
