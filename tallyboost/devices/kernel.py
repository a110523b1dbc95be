"""Binds a kernel and its callees to one compiler, and flattens its argument groups.

Also reports disk cache misses, so that a job can explain the latency of its first run.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import FunctionType
from typing import Any

from numba.core import event

from tallyboost.devices import primitives
from tallyboost.devices.primitives import ArgumentStructure, Function, Kernel, is_device_function

CONSTANT_TYPES = (bool, int, float, tuple)
# A Python scalar's type, or the (dtype, ndim, is C-contiguous) of an array or a NumPy scalar.
ArgumentType = type | tuple[Any, int, bool]

_compile_callback: ContextVar[Callable[[], None] | None] = ContextVar("on_compile", default=None)


def compute_repr_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def clone_function(function: Function, overrides: Mapping[str, Any], suffix: str = "") -> Function:
    """Copy `function`, with `overrides` in its globals and `suffix` on its qualified name."""
    clone = FunctionType(function.__code__, function.__globals__ | {**overrides}, function.__name__)
    clone.__qualname__ = function.__qualname__ + suffix
    return clone


class KernelBinder:
    """Compiles a kernel's callees with `jit`, and substitutes `backend_primitives` by name."""

    def __init__(self, jit: Function, backend_primitives: Mapping[str, Any]) -> None:
        self._jit = jit
        self._primitives = backend_primitives
        self._callees: dict[tuple[Function, str], Any] = {}

    def bind_kernel(self, kernel: Kernel, variant: object) -> Function:
        """Return the entry point of `kernel`, ready to compile.

        Numba names a cache file after the function and checks only the file that defines it. The
        name therefore includes a digest of every callee and constant, and of `variant` (the
        argument types): editing a callee invalidates it, and variants never share a file.
        """
        bindings, digest = self._resolve_globals(kernel.function, dict(kernel.overrides))
        function = clone_function(kernel.function, bindings)
        if kernel.argument_structure:
            # Inlined in Numba's IR, so that the body is typed and optimized only once.
            body = self._jit(function, inline="always")
            function, source = _generate_entry_point(function, body, kernel.argument_structure)
            digest += source
        function.__qualname__ += "_" + compute_repr_digest(digest, variant)
        return function

    def _resolve_globals(
        self, function: Function, overrides: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        """Return the globals to replace in `function`, and a digest of its transitive code."""
        code = function.__code__
        bindings: dict[str, Any] = {}
        parts: list[object] = [code.co_code, code.co_consts, code.co_names]
        for name in code.co_names:
            value = overrides.get(name, function.__globals__.get(name))
            if name in self._primitives and value is getattr(primitives, name, self):
                value = bindings[name] = self._primitives[name]
            if is_device_function(value):
                bindings[name], digest = self._bind_callee(value, overrides)
                parts.append(digest)
            elif isinstance(value, CONSTANT_TYPES):
                bindings[name] = value
                parts.append(value)
            elif isinstance(value, type) and issubclass(value, tuple):
                parts.append(getattr(value, "_fields", None))  # their order affects the code
        return bindings, compute_repr_digest(*parts)

    def _bind_callee(self, function: Function, overrides: Mapping[str, Any]) -> tuple[Any, str]:
        bindings, digest = self._resolve_globals(function, overrides)
        if (function, digest) not in self._callees:
            self._callees[function, digest] = self._jit(clone_function(function, bindings))
        return self._callees[function, digest], digest


def flatten_arguments(kernel: Kernel, args: tuple[Any, ...]) -> tuple[Kernel, tuple[Any, ...]]:
    """Expand the named tuples in `args`, and return the variant of `kernel` that rebuilds them."""
    for arg in args:
        if isinstance(arg, tuple):
            leaves: list[Any] = []
            return _with_structure(kernel, _collect_leaves(args, leaves)), tuple(leaves)
    return kernel, args


def _collect_leaves(args: tuple[Any, ...], leaves: list[Any]) -> ArgumentStructure:
    structure: list[tuple[type, ArgumentStructure] | None] = []
    for arg in args:
        if isinstance(arg, tuple):
            structure.append((type(arg), _collect_leaves(arg, leaves)))
        else:
            structure.append(None)
            leaves.append(arg)
    return tuple(structure)


@functools.cache
def _with_structure(kernel: Kernel, structure: ArgumentStructure) -> Kernel:
    return replace(kernel, argument_structure=structure)


def _generate_entry_point(
    function: Function, body: Function, structure: ArgumentStructure
) -> tuple[Function, str]:
    """Return a function of flat arguments that calls `body`, and its source.

    `structure` describes the last parameters of `function`; the CPU's span precedes them.
    """
    namespace: dict[str, Any] = {"__name__": function.__module__, "_body": body}
    parameters: list[str] = []

    def format_argument(node: tuple[Any, ArgumentStructure] | None) -> str:
        if node is None:
            parameters.append(f"arg{len(parameters)}")
            return parameters[-1]
        group_type, fields = node
        if not hasattr(group_type, "_fields"):
            raise TypeError(f"A tuple passed to kernel {function.__name__} must be a NamedTuple.")
        # The source is part of the cache key, so it includes the order of the fields.
        name = f"group{len(namespace)}_{compute_repr_digest(group_type._fields)}"
        namespace[name] = group_type
        return f"{name}({', '.join(map(format_argument, fields))})"

    code = function.__code__
    nodes = (None,) * (code.co_argcount - len(structure)) + structure
    arguments = ", ".join(map(format_argument, nodes))
    source = f"def {function.__name__}({', '.join(parameters)}): _body({arguments})"
    # Numba caches only functions that have a source file, so use the kernel's file and line.
    padding = "\n" * (code.co_firstlineno - 1)
    exec(compile(padding + source, code.co_filename, "exec"), namespace)
    return namespace[function.__name__], source


def get_argument_types(args: tuple[Any, ...]) -> tuple[ArgumentType, ...]:
    """Return the properties of the flat `args` that select a compiled GPU variant."""
    return tuple(
        [(a.dtype, a.ndim, a.flags.c_contiguous) if hasattr(a, "dtype") else type(a) for a in args]
    )


def notify_compilation() -> None:
    """Call this thread's `observe_first_compile` callback, unless it has been called."""
    if callback := _compile_callback.get():
        _compile_callback.set(None)
        callback()


class _CompileListener(event.Listener):
    def on_start(self, compile_event: event.Event) -> None:
        if compile_event.data["dispatcher"].py_func.__module__.startswith("tallyboost."):
            notify_compilation()

    def on_end(self, compile_event: event.Event) -> None:
        pass


@contextmanager
def observe_first_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` when this thread first compiles a kernel, for either device."""
    token = _compile_callback.set(callback)
    try:
        with event.install_listener("numba:compile", _CompileListener()):
            yield
    finally:
        _compile_callback.reset(token)
