"""Compiles kernels with numba-cuda. Only `load_kernel` needs a GPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tallyboost.devices.cache import add_target_suffix
from tallyboost.devices.cuda import _compat, primitives
from tallyboost.devices.cuda.primitives import cuda, types
from tallyboost.devices.kernel import ArgumentType, KernelBinder
from tallyboost.devices.primitives import Function, Kernel

_binder = KernelBinder(functools.partial(cuda.jit, device=True), vars(primitives))


def _to_numba_type(argument_type: ArgumentType) -> types.Type:
    if isinstance(argument_type, type):
        return {bool: types.boolean, int: types.int64, float: types.float64}[argument_type]
    dtype, ndim, is_contiguous = argument_type
    element = getattr(types, np.dtype(dtype).name)
    return types.Array(element, ndim, "C" if is_contiguous else "A") if ndim else element


def prepare_kernel(
    kernel: Kernel, argument_types: tuple[ArgumentType, ...]
) -> tuple[Function, Any]:
    """Return the entry point of `kernel` and its signature for `argument_types`."""
    signature = types.void(*map(_to_numba_type, argument_types))
    return _binder.bind_kernel(kernel, ("cuda", kernel.occupancy, argument_types)), signature


def get_launch_bounds(kernel: Kernel, block_size: int) -> tuple[int, int]:
    """Return `block_size` and the blocks per multiprocessor that give `kernel` its occupancy."""
    return block_size, kernel.occupancy // block_size


@functools.cache
def load_kernel(
    kernel: Kernel,
    argument_types: tuple[ArgumentType, ...],
    block_size: int,
    shared_bytes: int,
    gpu_id: int,
) -> Any:
    """Load `kernel` on the current GPU, `gpu_id`, with `shared_bytes` of dynamic shared memory."""
    function, signature = prepare_kernel(kernel, argument_types)
    target = cuda.get_current_device().compute_capability, cuda.runtime.get_version()
    jit = cuda.jit(cache=True, launch_bounds=get_launch_bounds(kernel, block_size))
    loaded = _compat.load_function(jit(add_target_suffix(function, target)), signature.args)
    if shared_bytes:
        _set_shared_memory_limit(loaded, shared_bytes, gpu_id)
    return loaded


def _set_shared_memory_limit(function: Any, nbytes: int, gpu_id: int) -> None:
    # numba-cuda has no option for more than 48 KB.
    from cuda.bindings import driver

    (status,) = driver.cuKernelSetAttribute(
        driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        nbytes,
        driver.CUkernel(int(_compat.get_core_kernel(function).handle)),
        driver.CUdevice(gpu_id),
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"GPU {gpu_id} lacks {nbytes} bytes of shared memory per block.")
