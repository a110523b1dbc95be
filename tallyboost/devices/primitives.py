"""Primitives with which a kernel is written once for both devices.

A portable kernel is a Python function whose first parameter is its `span` of the work items, which
it iterates with `iter_thread_items`. In a `warp_kernel`, a warp (32 threads on a GPU, one on a CPU)
shares each item of `iter_warp_items`. The functions below are written for one thread;
each backend overrides by name those that it implements differently.

A kernel's *callees* are the package's Python functions that it calls. They and the global constants
that they read are bound at compilation, and `Kernel.specialize` overrides them by name.

An *argument group* is a `NamedTuple` of arrays, scalars and other groups::

    class Rows(NamedTuple):
        values: Array  # float32 (row_count,)
        scale: float

    @kernel
    def scale_rows(span: WorkRange, rows: Rows, output: Array) -> None:
        for row in iter_thread_items(span):
            output[row] = rows.scale * rows.values[row]

    device.run_kernel(scale_rows, len(values), Rows(values, 0.5), output)

`run_kernel` and `CudaDevice.launch_kernel` flatten the groups, and a generated entry point rebuilds
them, so reading a field costs as much as reading a parameter. A kernel may unpack a group or pass
it to a callee, but cannot call its methods or properties. Every field must be a valid kernel
argument (not None, a string or a plain tuple), and an unused field is still passed at each launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeGuard

import numpy as np

Array = Any  # NumPy on a CPU, CuPy on a GPU
Scalar = Any  # a number whose width the compiler infers
WorkRange = Any  # (thread_index, thread_count, item_count) on a CPU; item_count on a GPU
Function = Callable[..., Any]
# For each argument: None, or an argument group's class and the structure of its fields.
type ArgumentStructure = tuple[tuple[type, ArgumentStructure] | None, ...]

WARP_SIZE = 1


@dataclass(frozen=True)
class Kernel:
    """A function that is compiled on first use, together with its callees."""

    function: Function
    is_per_warp: bool = False
    occupancy: int = 1024  # resident GPU threads per multiprocessor; fewer get more registers
    overrides: tuple[tuple[str, Function | int], ...] = ()
    argument_structure: ArgumentStructure = ()  # set by `flatten_arguments`

    def specialize(self, **overrides: Function | int) -> Kernel:
        """Return this kernel with `overrides` of global functions or constants added to its own.

        Raises `TypeError` for a name that is not in the result's `get_global_names()`.
        """
        result = replace(self, overrides=tuple((dict(self.overrides) | overrides).items()))
        if unknown := sorted(set(overrides) - result.get_global_names()):
            name = self.function.__name__
            raise TypeError(f"Neither kernel {name} nor its callees have the globals {unknown}.")
        return result

    def get_global_names(self) -> frozenset[str]:
        """Return the names that this kernel or a callee can read: the globals of their modules."""
        callees = [value for _, value in self.overrides if is_device_function(value)]
        return _collect_global_names(self.function, *callees)


def is_device_function(value: object) -> TypeGuard[FunctionType]:
    """Return whether `value` is compiled along with a kernel that calls it."""
    return isinstance(value, FunctionType) and value.__module__.startswith("tallyboost.")


@functools.cache
def _collect_global_names(*functions: Function) -> frozenset[str]:
    """Return the global names of `functions` and of their transitive callees."""
    names: set[str] = set()
    for function in functions:
        referenced = map(function.__globals__.get, function.__code__.co_names)
        callees = filter(is_device_function, referenced)
        names.update(function.__globals__, *map(_collect_global_names, callees))
    return frozenset(names)


kernel = Kernel
warp_kernel = functools.partial(Kernel, is_per_warp=True)


def iter_thread_items(span: WorkRange) -> range:
    """Return this thread's work items in `span`."""
    index, thread_count, count = span
    return range(max(count * index // thread_count, 0), count * (index + 1) // thread_count)


def iter_warp_items(span: WorkRange) -> range:
    """Return this warp's work items in `span`."""
    return iter_thread_items(span)


def get_accumulator_index(span: WorkRange) -> int:
    """Return the row, below `Device.accumulator_count`, that this thread may `atomic_add` to."""
    return span[0]


def atomic_add(array: Array, row: int, column: int, value: Scalar) -> Scalar:
    """Add `value` to `array[row, column]` and return the previous value.

    Unless `Device.has_atomic_add`, `row` must be private to this thread.
    """
    previous = array[row, column]
    array[row, column] = previous + value
    return previous


def prefetch(array: Array, index: Scalar) -> None:
    """Hint that flat `index` of `array` will be read. It may be out of bounds. No-op on a GPU."""


def get_lane_id() -> int:
    """Return this thread's index in its warp."""
    return 0


def sync_warp() -> None:
    """Make each lane's writes visible to the other lanes."""


def warp_prefix_sum(value: Scalar) -> Scalar:
    """Return the sum of `value` over this lane and all lower lanes."""
    return value


def warp_broadcast_last(value: Scalar) -> Scalar:
    """Return the last lane's `value`."""
    return value


def warp_reduce_sum(value: Scalar) -> Scalar:
    """Return the sum of `value` over all lanes."""
    return value


def warp_reduce_max(value: Scalar) -> Scalar:
    """Return the maximum of `value` over all lanes."""
    return value


def warp_add_array(target: Array, source: Array, sign: int) -> None:
    """Add `sign * source` to `target`, both int64 vectors, using all lanes."""
    for index in range(len(target)):
        target[np.uint64(index)] += sign * source[np.uint64(index)]
