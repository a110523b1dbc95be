"""Row hashes and dataset digests, which do not depend on the worker or page that stores a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.collective.reductions import create_accumulator, reduce_accumulator
from tallyboost.data.block import Block
from tallyboost.data.categories import RESERVED_KEY_BITS, hash_ids
from tallyboost.devices import Device
from tallyboost.devices.math import hash_uint32
from tallyboost.devices.primitives import (
    Array,
    Scalar,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)
from tallyboost.engine.store.page_store import Page
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer
from tallyboost.sketch.category_encoding import FOLD_COUNT

# A buffer's index is its salt in the digest, so this order is part of the checkpoint format.
DIGEST_BUFFERS = ("column_major_bins", "label", "weight", "group_weight", "position", "base_margin")


@kernel
def fill_row_hashes(span: WorkRange, first_row: int, seed: int, hashes: Array) -> None:
    """Fill uint32 (rows,) `hashes` from `seed` and the dataset row indices from `first_row`."""
    for index in iter_thread_items(span):
        row = first_row + index
        hashes[index] = hash_uint32(hash_uint32(row) ^ hash_uint32(hash_uint32(row >> 32) + seed))


def compute_row_hashes(device: Device, block: Block, seed: int) -> Array:
    """Return a uint32 hash of `seed` and the dataset index of each row of `block`."""
    row_hashes = device.xp.empty(block.row_count, np.uint32)
    device.run_kernel(fill_row_hashes, block.row_count, block.first_row, seed, row_hashes)
    return row_hashes


def invert_hash(word: Scalar) -> Scalar:
    """Return the uint32 that `hash_uint32` maps to the uint32 `word`."""
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * np.uint32(0x43021123))
    word = np.uint32(word ^ (word >> np.uint32(15)) ^ (word >> np.uint32(30)))
    word = np.uint32(word * np.uint32(0x1D69E2A5))
    return np.uint32(word ^ (word >> np.uint32(16)))


@kernel
def reseed_row_hashes(
    span: WorkRange, old_hashes: Array, old_seed: int, seed: int, hashes: Array
) -> None:
    """Fill uint32 (rows,) `hashes` for `seed` from the same rows' `old_hashes` for `old_seed`.

    This equals `fill_row_hashes` for the first 2**32 rows of a dataset, without needing their
    indices. Later rows get different hashes, which are as random and as reproducible.
    """
    difference = hash_uint32(old_seed) ^ hash_uint32(seed)
    for row in iter_thread_items(span):
        hashes[row] = hash_uint32(invert_hash(old_hashes[row]) ^ difference)


def assign_folds(device: Device, block: Block, seed: int) -> Array:
    """Return uint32 hashes of `block`'s rows for `seed`, equal to their folds modulo FOLD_COUNT.

    A query's rows share a fold, or their target statistics would leak each other's labels.
    """
    row_hashes = compute_row_hashes(device, block, seed)
    if block.query_ids is None:
        return row_hashes
    folds = ((hash_ids(block.query_ids) >> RESERVED_KEY_BITS) % FOLD_COUNT).astype(np.uint32)
    return row_hashes - row_hashes % FOLD_COUNT + device.xp.asarray(folds)


@kernel
def accumulate_hashes(
    span: WorkRange, row_hashes: Array, values: Array, salt: int, accumulator: Array
) -> None:
    """Add a hash of each row to the int64 (accumulators, 1) `accumulator`.

    It covers `salt`, uint32 (rows,) `row_hashes` and unsigned (features, rows) `values`.
    """
    total = np.int64(0)
    for index in iter_thread_items(span):
        row = np.uint64(index)
        word = hash_uint32(row_hashes[row] + salt)
        for feature in range(len(values)):
            value = np.uint32(values[np.uint64(feature), row])
            word = np.uint32((word ^ value) * np.uint32(0x9E3779B1))
        total += np.int64(hash_uint32(word))
    atomic_add(accumulator, get_accumulator_index(span) % len(accumulator), 0, total)


def compute_dataset_digest(
    streamer: PageStreamer, communicator: Communicator, pages: Sequence[Page]
) -> int:
    """Return a checkpoint's checksum of all that training reads from every worker's `pages`."""
    device, xp = streamer.device, streamer.device.xp
    accumulator = create_accumulator(device, 1)
    for view in streamer.iter_pages(pages, BufferAccess(("row_hashes", *DIGEST_BUFFERS))):
        row_hashes, row_count = view.arrays["row_hashes"], view.page.row_count
        if not row_count:
            continue
        inputs = [view.arrays.get(name) for name in DIGEST_BUFFERS]
        if view.page.query_offsets is not None:  # identify each query by its first row's hash
            offsets = xp.asarray(view.page.query_offsets)
            queries = xp.searchsorted(offsets, xp.arange(row_count), "right") - 1
            inputs.append(row_hashes[offsets[queries]])
        for salt, array in enumerate(inputs):
            if array is not None:
                values = array.view(f"u{array.itemsize}").reshape(-1, row_count)
                arguments = row_hashes, values, salt, accumulator
                device.run_kernel(accumulate_hashes, row_count, *arguments, cost=len(values))
    return int(reduce_accumulator(communicator, accumulator)[0])
