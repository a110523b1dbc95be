"""A mergeable weighted quantile summary of several columns, and a fixed tree of merges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tallyboost.data.keys import get_missing_key
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.sketch import gaps, kernels

ENTRIES_PER_BIN = 8
WEIGHT_BITS = 61


@dataclass(frozen=True)
class QuantileSummary:
    """`keys` and `ranks` are (columns, entries) on one device: see `kernels`.

    `errors` bounds each column's rank error. `key_types` has each column's type from `gaps`.
    """

    keys: Array
    ranks: Array
    errors: Array
    key_types: Array

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.keys, self.ranks, self.errors, self.key_types

    @staticmethod
    def from_keys(
        device: Device,
        keys: Array,
        weights: Array | None,
        max_bin: int,
        is_float64: np.ndarray | bool = False,
    ) -> QuantileSummary:
        """Summarize the (columns, rows) `keys`, which may be overwritten, for `max_bin` bins.

        Rows whose `weights` are 0 are omitted. `is_float64` marks the columns of float64 keys.
        """
        xp = device.xp
        errors = xp.zeros(len(keys))
        default_type = gaps.FLOAT32_KEYS if keys.dtype == np.int32 else gaps.INTEGER_KEYS
        key_types = xp.full(len(keys), default_type, np.int64)
        if np.any(is_float64):
            is_float64 = np.resize(is_float64, len(keys))
            key_types = xp.asarray(np.where(is_float64, gaps.FLOAT64_KEYS, default_type))
        entry_count = ENTRIES_PER_BIN * max_bin + 1 + kernels.GAP_ENTRIES
        if weights is None or not keys.size:
            sorted_keys = device.sort_rows(keys) if keys.size else keys
            return _prune_summary(
                device, sorted_keys, xp.empty((0, 0)), errors, key_types, entry_count
            )
        # Integer weights make the prefix sums independent of the order of summation.
        shift = WEIGHT_BITS - len(weights).bit_length() - math.frexp(float(weights.max()))[1]
        quantized = xp.ceil(xp.ldexp(weights.astype(np.float64), shift)).astype(np.int64)
        quantized = xp.where(weights > 0, xp.maximum(quantized, 1), 0)
        keys = xp.where(weights > 0, keys, keys.dtype.type(get_missing_key(keys.dtype)))
        order = device.argsort_rows(keys)
        # A GPU is fast only at one long prefix sum. It overflows, but its differences do not.
        sums = xp.cumsum(quantized[order].ravel()).reshape(keys.shape)
        sums[1:] -= sums[:-1, -1:].copy()
        ranks = xp.ldexp(sums.astype(np.float64), -shift)
        errors += math.ldexp(int(xp.count_nonzero(quantized)), -shift)
        sorted_keys = xp.take_along_axis(keys, order, axis=1)
        return _prune_summary(device, sorted_keys, ranks, errors, key_types, entry_count)

    @staticmethod
    def from_blocks(
        device: Device,
        keys: Array,
        weights: Array | None,
        offsets: Sequence[int],
        max_bin: int,
        is_float64: np.ndarray | bool = False,
    ) -> QuantileSummary:
        """Summarize each block of rows between `offsets`, with the parameters of `from_keys`.

        The result has the first block's columns, then the second's, and so on.
        """
        xp, row_slices = device.xp, list(itertools.starmap(slice, itertools.pairwise(offsets)))
        if weights is not None:
            parts = [
                QuantileSummary.from_keys(device, keys[:, rows], weights[rows], max_bin, is_float64)
                for rows in row_slices
            ]
            fields = zip(*(part.arrays for part in parts), strict=True)
            return QuantileSummary(*map(xp.concatenate, fields))
        sizes = np.diff(offsets).tolist()
        padded = xp.empty((len(row_slices), len(keys), max(sizes)), keys.dtype)
        padded[:, :, min(sizes) :] = get_missing_key(keys.dtype)
        for block_keys, rows, size in zip(padded, row_slices, sizes, strict=True):
            block_keys[:, :size] = keys[:, rows]
        stacked = padded.reshape(-1, max(sizes))
        return QuantileSummary.from_keys(device, stacked, None, max_bin, is_float64)

    def select_blocks(self, count: int, selection: slice) -> QuantileSummary:
        """Return a copy of the blocks in `selection`, out of the `count` in this summary."""

        def select_array(array: Array) -> Array:
            selected = array.reshape(count, -1, *array.shape[1:])[selection]
            return selected.copy().reshape(-1, *array.shape[1:])

        return QuantileSummary(*map(select_array, self.arrays))

    def merge(self, device: Device, other: QuantileSummary) -> QuantileSummary:
        """Return the summary of the rows of both this summary and `other`, computed on `device`."""
        column_count, entry_count = self.keys.shape
        shape = (column_count, entry_count + other.keys.shape[1])
        union = device.xp.empty(shape, self.keys.dtype), device.xp.empty(shape)
        for source, peer, is_second in ((self, other, False), (other, self, True)):
            arguments = source.keys, source.ranks, peer.keys, peer.ranks, is_second, *union
            device.run_kernel(
                kernels.merge_summary_entries, column_count, *arguments, cost=entry_count
            )
        return _prune_summary(
            device, *union, self.errors + other.errors, self.key_types, entry_count
        )

    def compute_cuts(
        self, device: Device, bin_count: int, is_float64: np.ndarray | bool = False
    ) -> Array:
        """Return (columns, bin_count - 1) keys at which bins start, padded with the missing key.

        Columns marked in `is_float64` are cut at float32 values if that separates the same keys, so
        that 0.7 stays in its bin when it later arrives as a float32, which is slightly smaller.
        """
        column_count, entry_count = self.keys.shape
        cuts = device.xp.empty((column_count, bin_count - 1), self.keys.dtype)
        missing = get_missing_key(cuts.dtype)
        masks = device.xp.asarray(np.where(np.broadcast_to(is_float64, column_count), -1 << 29, -1))
        scratch = device.xp.empty((column_count, 2 * gaps.MAX_GAPS), np.int64)
        arguments = self.keys, self.ranks, missing, self.key_types, masks, scratch, cuts
        device.run_kernel(kernels.select_cuts, column_count, *arguments, cost=entry_count)
        return cuts


def _prune_summary(
    device: Device, keys: Array, ranks: Array, errors: Array, key_types: Array, entry_count: int
) -> QuantileSummary:
    shape = (len(keys), entry_count)
    pruned = device.xp.empty(shape, keys.dtype), device.xp.empty(shape)
    exact_limit = (entry_count - kernels.GAP_ENTRIES) // ENTRIES_PER_BIN
    arguments = keys, ranks, get_missing_key(keys.dtype), exact_limit, key_types, *pruned, errors
    device.run_kernel(kernels.prune_summary, len(keys), *arguments, cost=entry_count)
    return QuantileSummary(*pruned, errors, key_types)


class MergeTree:
    """Merges the summaries of `block_count` blocks along a binary tree fixed by block index.

    Merging is lossy, so its order affects the cuts. A fixed tree makes them independent of the
    assignment of blocks to workers. `subtrees` has the maximal complete subtrees by (level, index).
    """

    def __init__(self, device: Device, block_count: int) -> None:
        self._device = device
        self._block_count = block_count
        self.subtrees: dict[tuple[int, int], QuantileSummary] = {}

    def add_blocks(self, first: int, count: int, summary: QuantileSummary) -> None:
        """Add `count` blocks from index `first`, as a `summary` from `from_blocks`.

        Each level of the tree is merged in one step.
        """
        level = 0
        while count > 1:
            low, high = first & 1, count - ((first + count) & 1)
            for index in (*range(low), *range(high, count)):  # blocks without a sibling here
                block = summary.select_blocks(count, slice(index, index + 1))
                self.add_subtree(level, first + index, block)
            if low == high:
                return
            siblings = [
                summary.select_blocks(count, slice(low + parity, high, 2)) for parity in (0, 1)
            ]
            summary = siblings[0].merge(self._device, siblings[1])
            level, first, count = level + 1, (first + low) >> 1, (high - low) >> 1
        self.add_subtree(level, first, summary)

    def add_subtree(self, level: int, index: int, summary: QuantileSummary) -> None:
        """Add the `summary` of subtree `index` of `level`. A block is a subtree of level 0."""
        while 1 << level < self._block_count:
            if (index ^ 1) << level < self._block_count:
                sibling = self.subtrees.pop((level, index ^ 1), None)
                if sibling is None:
                    break
                first, second = (sibling, summary) if index & 1 else (summary, sibling)
                summary = first.merge(self._device, second)
            level, index = level + 1, index >> 1
        self.subtrees[level, index] = summary

    def get_root(self) -> QuantileSummary:
        """Return the summary of all blocks, which must have been added."""
        (summary,) = self.subtrees.values()
        return summary
