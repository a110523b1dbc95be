"""Every use of numba-cuda's private APIs. tests/devices/test_numba_contracts.py tests each one."""

from __future__ import annotations

from typing import Any

from tallyboost.devices.kernel import notify_compilation


def load_function(dispatcher: Any, parameter_types: tuple[Any, ...]) -> Any:
    """Load `dispatcher`'s kernel for `parameter_types` on the current GPU, compiling if needed."""
    # `compile` would also find a cached kernel, but only after 0.5 s of initialization.
    if not (compiled := dispatcher._cache._load_overload(parameter_types, dispatcher.targetctx)):
        notify_compilation()
        compiled = dispatcher.compile(parameter_types)
    return compiled._codelibrary.get_cufunc()


def get_core_kernel(function: Any) -> Any:
    """Return the `cuda.core.Kernel` of a `function` from `load_function`."""
    return function.kernel


def marshal_arguments(args: tuple[Any, ...], array_type: type[Any]) -> list[Any]:
    """Expand each `array_type` (CuPy array) in `args` to the fields of numba-cuda's array ABI.

    numba-cuda's launcher validates and wraps each array, which is several times slower.
    """
    values: list[Any] = []
    for arg in args:
        if type(arg) is array_type:
            values += 0, 0, arg.size, arg.itemsize, arg.data.ptr, *arg.shape, *arg.strides
        else:
            values.append(arg)
    return values
