"""Moves rows between workers, and collects the rows of each query on one worker, its owner.

A query's owner is the worker that read one of its rows, chosen at random. So a query that is
already on one worker stays there, and scattered queries are distributed as evenly as the rows were.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tallyboost.collective.communicator import Communicator
from tallyboost.data.categories import RESERVED_KEY_BITS, hash_ids
from tallyboost.data.row_ranges import contains_ranges, merge_ranges
from tallyboost.engine.dataset.query_segments import (
    UNASSIGNED_RANK,
    QuerySegmentIndex,
    QuerySegments,
)
from tallyboost.engine.store.page_store import Buffers, RowRanges
from tallyboost.engine.store.writer import PageWriter, select_rows

EMPTY_INT64 = np.empty(0, np.int64)


class RowExchange[Target]:
    """Queues batches of rows for any rank, and delivers them in one all-to-all.

    A batch's target tells the receiver where to write it.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._queues: list[list[tuple[Target, Buffers]]] = [
            [] for _ in range(communicator.world_size)
        ]

    def enqueue_rows(self, rank: int, target: Target, buffers: Buffers) -> None:
        """Queue `buffers` and their `target` for `rank`. Those for other ranks move to the host."""
        if rank != self._communicator.rank:
            buffers = {name: self._communicator.device.to_host(a) for name, a in buffers.items()}
        self._queues[rank].append((target, buffers))

    def exchange_rows(self) -> list[list[tuple[Target, Buffers]]]:
        """Send the queued batches, and return those received from each rank. Collective call."""
        queues, self._queues = self._queues, [[] for _ in self._queues]
        return self._communicator.all_to_all(queues)


@dataclass(frozen=True)
class QueryAssignment:
    query_offsets: np.ndarray  # the first local row of each query that this rank owns, then the end
    row_ranges: RowRanges  # the dataset rows that this rank owns
    outgoing_row_count: int  # rows that this rank reads and another owns


def assign_queries(
    communicator: Communicator, index: QuerySegmentIndex, loaded_ranges: np.ndarray
) -> QueryAssignment:
    """Set the owner and target offset of each segment of `index` outside `loaded_ranges`.

    Collective. If the segments do not fit in memory, it processes the queries in several passes.
    """
    pass_count = max(
        communicator.all_gather(index.segment_count // index.max_resident_segments + 1)
    )
    query_offsets, row_count, outgoing_row_count = [np.zeros(1, np.int64)], 0, 0
    row_ranges: RowRanges = []

    def select_segments(segments: QuerySegments, pass_index: int) -> np.ndarray:
        mask = ~contains_ranges(loaded_ranges, segments.first_rows, segments.first_rows + 1)
        if pass_count > 1:
            hashes = hash_ids(segments.query_ids) >> RESERVED_KEY_BITS & 0xFFFFF
            mask &= hashes % pass_count == pass_index
        return np.flatnonzero(mask)

    for pass_index in range(pass_count):
        blocks = []
        for block in index:
            selected = select_segments(block, pass_index)
            fields = block.first_rows[selected], block.lengths[selected]
            blocks.append((block.query_ids.take(selected), *fields))
        ids = _concatenate_ids([block[0] for block in blocks])
        first_rows, lengths = (
            np.concatenate([EMPTY_INT64, *(b[n] for b in blocks)]) for n in (1, 2)
        )
        owners, targets, offsets, ranges = _assign_segments(
            communicator, ids, first_rows, lengths, row_count
        )
        query_offsets.append(row_count + offsets[1:])
        row_count, start = row_count + int(offsets[-1]), 0
        row_ranges.append(ranges if pass_count == 1 else index.store.spill_file.write_array(ranges))
        outgoing_row_count += int(lengths[owners != communicator.rank].sum())
        for block in index.iter_mutable():
            selected = select_segments(block, pass_index)
            block.owner_ranks[selected] = owners[start : start + len(selected)]
            block.target_offsets[selected] = targets[start : start + len(selected)]
            start += len(selected)
    return QueryAssignment(np.concatenate(query_offsets), row_ranges, outgoing_row_count)


def _assign_segments(
    communicator: Communicator,
    query_ids: pa.Array,
    first_rows: np.ndarray,
    lengths: np.ndarray,
    first_target: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the segments' owners and target offsets, and this rank's query offsets and ranges.

    The rows that this rank receives get the indices from `first_target`.
    """
    distinct_ids, inverse = _factorize_ids(query_ids)
    row_counts = np.bincount(inverse, lengths, len(distinct_ids)).astype(np.int64)
    codes, owners = _elect_owners(communicator, distinct_ids, row_counts)[:, inverse]
    order, counts = _group_by_rank(owners, communicator.world_size)
    segments = np.stack([codes, first_rows, lengths])[:, order]
    received = communicator.all_to_all(_split_by_counts(segments, counts))
    codes, first_rows, lengths = np.concatenate(received, axis=1)
    offsets, query_offsets = _compute_offsets(codes, first_rows, lengths)
    replies = _split_by_counts(offsets + first_target, [message.shape[1] for message in received])
    targets = np.empty(len(order), np.int64)
    targets[order] = np.concatenate(communicator.all_to_all(replies))
    row_ranges = merge_ranges([np.stack([first_rows, first_rows + lengths], axis=1)])
    return owners, targets, query_offsets, row_ranges


def _elect_owners(communicator: Communicator, ids: pa.Array, row_counts: np.ndarray) -> np.ndarray:
    """Return each id's global integer code and owner. Its hash selects the rank that decides."""
    size = communicator.world_size
    if size == 1:
        return np.stack([np.arange(len(ids)), np.zeros_like(row_counts)])
    hashes = hash_ids(ids) >> 24 & (1 << 39) - 1
    order, counts = _group_by_rank(hashes % size, size)
    claims = [(ids.take(i), row_counts[i], hashes[i]) for i in _split_by_counts(order, counts)]
    received = communicator.all_to_all(claims)
    claim_counts = [len(claim[0]) for claim in received]
    _, queries = _factorize_ids(_concatenate_ids([claim[0] for claim in received]))
    weights, draws = (np.concatenate([claim[field] for claim in received]) for field in (1, 2))
    # Inverse transform sampling among each query's claims, weighted by their row counts.
    by_query = np.argsort(queries, kind="stable")
    totals = np.bincount(queries, weights).astype(np.int64)
    samples = (np.cumsum(totals) - totals)[queries] + draws // size % totals[queries]
    winners = by_query[np.searchsorted(np.cumsum(weights[by_query]), samples, side="right")]
    owners = np.repeat(range(size), claim_counts)[winners]
    replies = _split_by_counts(np.stack([queries * size + communicator.rank, owners]), claim_counts)
    result = np.empty((2, len(ids)), np.int64)
    result[:, order] = np.concatenate(communicator.all_to_all(replies), axis=1)
    return result


def _compute_offsets(
    codes: np.ndarray, first_rows: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return segment and query offsets. Queries, and the rows of each, keep the dataset's order."""
    row_order = np.argsort(first_rows, kind="stable")
    _, queries = _factorize_ids(pa.array(codes[row_order]))
    order = row_order[np.argsort(queries, kind="stable")]
    offsets = np.empty_like(lengths)
    offsets[order] = np.cumsum(lengths[order]) - lengths[order]
    query_sizes = np.bincount(queries, lengths[row_order]).astype(np.int64)
    return offsets, np.append(0, np.cumsum(query_sizes))


def _factorize_ids(ids: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct `ids` in order of appearance, and each id's index among them."""
    encoded = ids.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def _concatenate_ids(arrays: list[pa.Array]) -> pa.Array:
    # A worker without rows cannot know the type of the ids.
    return pa.concat_arrays([a for a in arrays if len(a)] or [pa.array([], pa.int64())])


def _group_by_rank(ranks: np.ndarray, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=world_size)


def _split_by_counts(array: np.ndarray, counts: np.ndarray | list[int]) -> list[np.ndarray]:
    return np.split(array, np.cumsum(counts)[:-1], axis=-1)


class QueryShuffler:
    """Writes each row on its query's owner, in exchanges of about `batch_rows` rows.

    Rows that their owner reads, as nearly all of contiguous queries are, are written directly.
    """

    def __init__(
        self,
        communicator: Communicator,
        index: QuerySegmentIndex,
        outgoing_row_count: int,
        writer: PageWriter,
        batch_rows: int,
    ) -> None:
        self._device, self._rank, self._writer = communicator.device, communicator.rank, writer
        self._index, self._batch_rows, self._queued_row_count = index, batch_rows, 0
        self._exchange = RowExchange[np.ndarray](communicator)
        exchange_count = -(-outgoing_row_count // batch_rows)
        self._remaining_exchanges = max(communicator.all_gather(exchange_count))

    def write_block(self, first_row: int, row_count: int, buffers: Buffers) -> None:
        """Write or queue `buffers`, which have `row_count` dataset rows from `first_row`."""
        segments, end = self._index.find_segments(first_row), first_row + row_count
        starts = segments.first_rows
        first, last = np.searchsorted(starts, [first_row + 1, end])
        overlapping = slice(first - 1, last)  # the first and last may extend beyond these rows
        owners = segments.owner_ranks[overlapping]
        lengths = np.diff(starts[first:last], prepend=first_row, append=end)
        shifts = segments.target_offsets[overlapping] - (starts[overlapping] - first_row)
        if (owners == self._rank).all() and (shifts == shifts[0]).all():
            self._writer.write_range(int(shifts[0]), row_count, buffers)
            return
        targets = np.repeat(shifts, lengths) + np.arange(row_count)
        row_owners = np.repeat(owners, lengths)
        for owner in np.unique(owners[owners != UNASSIGNED_RANK]):
            selected = np.flatnonzero(row_owners == owner)
            rows = select_rows(self._device, buffers, selected)
            if owner == self._rank:
                self._writer.scatter_rows(targets[selected], rows)
            else:
                self._exchange.enqueue_rows(owner, targets[selected], rows)
                self._queued_row_count += len(selected)
        if self._queued_row_count >= self._batch_rows:
            self._exchange_rows()

    def flush(self) -> None:
        """Join the remaining exchanges, of which every worker performs the same number."""
        while self._remaining_exchanges:
            self._exchange_rows()

    def _exchange_rows(self) -> None:
        self._remaining_exchanges, self._queued_row_count = self._remaining_exchanges - 1, 0
        for batches in self._exchange.exchange_rows():
            for targets, rows in batches:
                arrays = {name: self._device.xp.asarray(array) for name, array in rows.items()}
                self._writer.scatter_rows(targets, arrays)
