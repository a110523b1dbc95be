"""Learns an additive margin bias for each display position, so that the trees do not fit it."""

from __future__ import annotations

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.collective.reductions import create_accumulator, reduce_accumulator
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import (
    Array,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.engine.dataset.pages import MAX_POSITIONS
from tallyboost.engine.trees.node_table import GRADIENT_STEP, HESSIAN_STEP

BIAS_LEARNING_RATE = 0.5  # both rows of a pair are updated, so a full Newton step would overshoot
BIAS_DAMPING = 1.0


@kernel
def add_position_bias(
    span: WorkRange, margins: Array, positions: Array, bias: Array, output: Array
) -> None:
    """Write `margins` + `bias`[`positions`] to `output`, float32 (1, rows)."""
    for row in iter_thread_items(span):
        output[0, row] = margins[0, row] + bias[positions[row]]


@kernel
def sum_gradients_by_position(span: WorkRange, pairs: Array, positions: Array, sums: Array) -> None:
    """Add the quantized `pairs`, int64 (rows,), by `positions` to `sums`, int64
    (accumulators, 2 * MAX_POSITIONS)."""
    accumulator = get_accumulator_index(span) % len(sums)
    for row in iter_thread_items(span):
        atomic_add(sums, accumulator, 2 * positions[row], np.int64(np.int32(pairs[row])))
        atomic_add(sums, accumulator, 2 * positions[row] + 1, pairs[row] >> 32)


class PositionBias:
    """The bias `values` of all positions, starting from `initial`, or from zeros if it is None."""

    def __init__(
        self, device: Device, communicator: Communicator, initial: np.ndarray | None
    ) -> None:
        self._device, self._communicator = device, communicator
        self.values = np.zeros(MAX_POSITIONS, np.float32)
        if initial is not None:
            self.values[: len(initial)] = initial
        self._bias = device.xp.array(self.values)
        self._sums = create_accumulator(device, 2 * MAX_POSITIONS)

    def shift_margins(self, margins: Array, positions: Array, output: Array) -> None:
        """Write a page's `margins` plus the bias of its `positions` to `output`."""
        args = margins, positions, self._bias, output
        self._device.run_kernel(add_position_bias, len(positions), *args)

    def add_gradients(self, pairs: Array, positions: Array) -> None:
        """Accumulate a page's quantized gradient `pairs` by its `positions`."""
        self._device.run_kernel(sum_gradients_by_position, len(pairs), pairs, positions, self._sums)

    def update_values(self, quantization: Array) -> None:
        """Take a Newton step from all workers' sums, which are in the steps of `quantization`."""
        steps = self._device.to_host(quantization)[[GRADIENT_STEP, HESSIAN_STEP]]
        sums = self._device.to_host(reduce_accumulator(self._communicator, self._sums))
        gradients, hessians = (sums.reshape(-1, 2) * steps).T
        update = BIAS_LEARNING_RATE * gradients / (hessians + BIAS_DAMPING)
        self.values = (self.values - update).astype(np.float32)
        self._bias[...] = self._device.xp.asarray(self.values)
        self._sums.fill(0)
