"""Assigns rows to minibatches: the rows that one partition processes between two combinations.

An epoch is a sequence of steps, and in each step every partition has one minibatch. Each chunk of
`batch_count` consecutive rows contributes one row to every minibatch, so a minibatch is an unbiased
sample even of sorted files. The assignment is independent of workers, threads and memory budgets.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.math import hash_uint32
from tallyboost.devices.primitives import Array, WorkRange, iter_thread_items, kernel
from tallyboost.params.definitions import Params

MIN_PARTITIONS = 4
MIN_MINIBATCH_ROWS, MAX_MINIBATCH_ROWS = 32, 8192  # by default


@dataclass(frozen=True)
class ParallelismTarget:
    """The schedule that saturates a device type."""

    step_count: int
    partition_count: int
    row_count: int  # per minibatch, below which more partitions do not pay off


PARALLELISM_TARGETS = {
    "cpu": ParallelismTarget(32, 48, 256),
    "cuda": ParallelismTarget(16, 4096, 128),
}


@kernel
def assign_minibatches(
    span: WorkRange, first_row: int, permutation: Array, seed: int, batch_indices: Array
) -> None:
    """Fill int64 (rows,) `batch_indices` for the dataset rows from `first_row`.

    Each chunk of rows rotates the int64 (batches,) `permutation` at random, unless `seed` < 0.
    """
    for index in iter_thread_items(span):
        row, batch_count = first_row + index, len(permutation)
        chunk = row // batch_count
        rotation = np.int64(hash_uint32(hash_uint32(chunk) + seed)) if seed >= 0 else 0
        batch_indices[index] = permutation[(row - chunk * batch_count + rotation) % batch_count]


@dataclass(frozen=True)
class MinibatchSchedule:
    """The minibatch of partition p in step s has the index s * partition_count + p."""

    row_count: int
    step_count: int
    partition_count: int
    seed: int
    is_shuffled: bool

    @staticmethod
    def from_params(params: Params, device_type: str, row_count: int) -> MinibatchSchedule:
        """Schedule `row_count` rows as `params` specify, with the defaults of `device_type`."""
        target = PARALLELISM_TARGETS[device_type]
        step_rows = row_count // target.step_count
        saturating = min(step_rows // target.row_count, target.partition_count)
        partitions = max(saturating, step_rows // MAX_MINIBATCH_ROWS, MIN_PARTITIONS)
        partitions = min(params.partitions or partitions, row_count)
        steps = max(min(row_count // (partitions * MIN_MINIBATCH_ROWS), target.step_count), 1)
        default_interval = min(-(-row_count // (partitions * steps)), 2 * MAX_MINIBATCH_ROWS)
        steps = -(-row_count // (partitions * (params.combine_interval or default_interval)))
        return MinibatchSchedule(row_count, steps, partitions, params.random_state, params.shuffle)

    @property
    def batch_count(self) -> int:
        return self.step_count * self.partition_count

    @property
    def batch_size(self) -> int:
        """The number of slots in a minibatch. Row r occupies slot r // batch_count."""
        return -(-self.row_count // self.batch_count)

    def assign_rows(self, device: Device, first_row: int, row_count: int) -> Array:
        """Return the minibatch index of each of `row_count` dataset rows from `first_row`."""
        indices, seed = device.xp.empty(row_count, np.int64), self.seed if self.is_shuffled else -1
        permutation = device.xp.asarray(self._permutation)
        device.run_kernel(assign_minibatches, row_count, first_row, permutation, seed, indices)
        return indices

    def compute_batch_sizes(self, device: Device) -> np.ndarray:
        """Return the row counts, of shape (step_count, partition_count), computed on `device`."""
        quotient, remainder = divmod(self.row_count, self.batch_count)
        sizes = np.full(self.batch_count, quotient)
        sizes[device.to_host(self.assign_rows(device, self.row_count - remainder, remainder))] += 1
        return sizes.reshape(self.step_count, self.partition_count)

    def get_epoch_order(self, epoch: int) -> tuple[list[int], np.ndarray]:
        """Return the order in `epoch` of the steps, and of the slots in each minibatch."""
        random = np.random.RandomState([self.seed, epoch])  # NumPy never changes this stream
        permute = random.permutation if self.is_shuffled else np.arange
        return permute(self.step_count).tolist(), permute(self.batch_size)

    @cached_property
    def _permutation(self) -> np.ndarray:
        permute = np.random.RandomState(self.seed).permutation if self.is_shuffled else np.arange
        return permute(self.batch_count)
