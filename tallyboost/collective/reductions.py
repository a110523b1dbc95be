"""Exact sums of floats, which depend neither on order nor on the number of workers.

A float32 is a 24-bit integer times a power of two. Each of 32 int64 limbs accumulates the values of
8 consecutive exponents. `limbs` is int64 (accumulator_count, slot_count * LIMB_COUNT).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Protocol

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.math import float_to_bits
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
    warp_reduce_sum,
)

LIMB_COUNT = 33  # the last counts infinities
GPU_ACCUMULATOR_SIZE = 1 << 21


class Reducer(Protocol):
    def allreduce(self, array: Array) -> None:
        """Replace a contiguous device `array` with its sum over all workers."""


def add_exact(limbs: Array, row: int, slot: int, value: Scalar) -> None:
    """Add the float32 `value` to the sum `slot` in accumulator row `row` of `limbs`."""
    bits = float_to_bits(value)
    exponent = (bits >> 23) & 255
    mantissa = np.int64((bits & 0x7FFFFF) | (0x800000 if exponent else 0))
    exponent = max(exponent, 1)
    mantissa <<= exponent & 7
    limb = slot * LIMB_COUNT + (exponent >> 3) + (exponent == 255)
    atomic_add(limbs, row, limb, -mantissa if bits < 0 else mantissa)


@kernel
def add_weighted_values(
    span: WorkRange, values: Array, weights: Array, limbs: Array, slot: int
) -> None:
    """Add `values * weights`, float32 (count,), to sum `slot`. An empty array means ones."""
    for index in iter_thread_items(span):
        value = values[index] if values.size else np.float32(1)
        weight = weights[index] if weights.size else np.float32(1)
        if weight:  # a row of weight 0 may have an infinite value
            add_exact(limbs, get_accumulator_index(span), slot, value * weight)


@warp_kernel
def reduce_limbs(span: WorkRange, limbs: Array, halves: Array) -> None:
    """Sum the rows of `limbs` into int64 (columns, 2) `halves`, and clear them.

    The high and low 32 bits are summed separately, so that an allreduce cannot overflow.
    """
    for column in iter_warp_items(span):
        high, low = 0, 0
        for row in range(get_lane_id(), len(limbs), WARP_SIZE):
            high += limbs[row, column] >> 32
            low += limbs[row, column] & 0xFFFFFFFF
            limbs[row, column] = 0
        high, low = warp_reduce_sum(high), warp_reduce_sum(low)
        if get_lane_id() == 0:
            halves[column, 0], halves[column, 1] = high, low


class ExactSums:
    """`slot_count` running sums on `device`. Kernels may call `add_exact` on `limbs`."""

    def __init__(self, device: Device, slot_count: int) -> None:
        self._device = device
        self.limbs = device.xp.zeros((device.accumulator_count, slot_count * LIMB_COUNT), np.int64)
        self._halves = device.xp.zeros((slot_count * LIMB_COUNT, 2), np.int64)

    def add(self, slot: int, count: int, values: Array, weights: Array) -> None:
        """Add `count` products of `values` and `weights` to sum `slot`. Empty arrays mean ones."""
        self._device.run_kernel(add_weighted_values, count, values, weights, self.limbs, slot)

    def allreduce_async(self, reducer: Reducer) -> Callable[[], list[float]]:
        """Sum each slot over `reducer` and reset it; return a function that awaits the sums."""
        self._device.run_kernel(reduce_limbs, len(self._halves), self.limbs, self._halves)
        reducer.allreduce(self._halves)
        fetch = self._device.to_host_async(self._halves)
        return lambda: list(map(_limbs_to_float, fetch().reshape(-1, LIMB_COUNT, 2).tolist()))


def _limbs_to_float(limbs: list[list[int]]) -> float:
    if any(limbs[-1]):
        return math.inf
    integer = sum(((high << 32) + low) << 8 * index for index, (high, low) in enumerate(limbs))
    return float(Fraction(integer, 1 << 150))


def get_weight_scale(total_weight: float) -> float:
    """Return the power of two that scales weights of sum `total_weight` to fit an int64."""
    return 2.0 ** (60 - math.frexp(total_weight)[1])


def quantize_weight(weights: Array, row: int, scale: float) -> Scalar:
    """Return `weights[row] * scale` as an int64. Empty `weights` mean ones."""
    return np.int64(weights[row] * scale + 0.5 if weights.size else scale)


def create_accumulator(device: Device, size: int) -> Array:
    """Return zeroed int64 rows of `size` for `atomic_add`, on `device`.

    A thread uses row `get_accumulator_index(span) % len(accumulator)`. CPU threads need a row each.
    GPU threads share rows, and additional rows only reduce contention.
    """
    row_count = device.accumulator_count
    if device.has_atomic_add:
        row_count = min(row_count, max(GPU_ACCUMULATOR_SIZE // size, 1))
    return device.xp.zeros((row_count, size), np.int64)


def reduce_accumulator(reducer: Reducer, accumulator: Array) -> Array:
    """Return the column sums of `accumulator` over all workers of `reducer`."""
    total = accumulator.sum(axis=0)
    reducer.allreduce(total)
    return total
