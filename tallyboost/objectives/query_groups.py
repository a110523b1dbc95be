"""The query groups of a page, and a stable segmented sort of their rows by score."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
)

SORT_TILE_ROWS = {"cpu": 1024, "cuda": 64}  # up to this size, rank sort is faster than merging
MAX_QUERY_ROWS = 1_000_000
# With one long query, QueryGroups uses 28 bytes per row, and the largest ranking binding (MAP with
# sampled pairs) 44. Single-row queries use less, including their offsets and ideal DCG.
RANKING_BYTES_PER_ROW = 72


class SortedQueries(NamedTuple):
    """A page's queries, with their rows in rank order."""

    offsets: Array  # int64 (queries + 1,)
    ends: Array  # int64 (queries,), excluding rows of weight 0
    scores: Array  # float32 (rows,)
    rows: Array  # int32 (rows,) indices into the page


class DcgTables(NamedTuple):
    """The terms of NDCG. A table that a kernel does not read may be empty."""

    gains: Array  # float32, by label
    discounts: Array  # float32, by rank
    ideal_dcg: Array  # float64, by query


def get_label_gain(label: Scalar, gains: Array) -> Scalar:
    """Return the entry of `gains` for the relevance `label`, or `label` if `gains` is empty."""
    return gains[min(np.uint32(label), np.uint32(len(gains) - 1))] if gains.size else label


@warp_kernel
def fill_segment_sequences(
    span: WorkRange, bounds: Array, initial: Array, step: int, values: Array
) -> None:
    """Fill each segment of int32 `values` with `initial[segment] + step * i`.

    `bounds` is int64 (segments + 1,) and `initial` is int64 (segments,).
    """
    for segment in iter_warp_items(span):
        for index in range(bounds[segment] + get_lane_id(), bounds[segment + 1], WARP_SIZE):
            values[index] = initial[segment] + step * (index - bounds[segment])


def get_buffer_index(size: int, width: int) -> int:
    """Return the buffer for runs of `width`, so that a query of `size` rows ends in buffer 0."""
    buffer = 0
    while width < size:
        buffer, width = 1 - buffer, 2 * width
    return buffer


@kernel
def sort_query_tiles(
    span: WorkRange,
    scores: Array,
    query_ids: Array,
    offsets: Array,
    width: int,
    sorted_scores: Array,
    sorted_rows: Array,
) -> None:
    """Stably sort each tile of `width` rows of each query by descending float32 (rows,) `scores`.

    `query_ids` is int32 (rows,) and `offsets` int64 (queries + 1,). Writes float32 `sorted_scores`
    and int32 `sorted_rows`, of shape (buffers, rows).
    """
    for row in iter_thread_items(span):
        first, end = offsets[query_ids[row]], offsets[query_ids[row] + 1]
        start = row - ((row - first) & (width - 1))
        tile, buffer = scores[start : min(start + width, end)], get_buffer_index(end - first, width)
        score, tile_index, rank = scores[row], np.int32(row - start), np.int32(0)
        for other in range(np.int32(len(tile))):
            other_score = tile[np.uint32(other)]
            precedes = (other_score > score) | (
                (other_score == score) & (np.int32(other) < tile_index)
            )
            rank = np.int32(rank + precedes)
        sorted_scores[buffer, start + rank] = score
        sorted_rows[buffer, start + rank] = row


@kernel
def merge_sorted_runs(
    span: WorkRange,
    indices: Array,
    query_ids: Array,
    offsets: Array,
    shift: int,
    scores: Array,
    rows: Array,
) -> None:
    """Merge adjacent sorted runs of 2**`shift` rows from one buffer into the other.

    `indices` is int32 and lists the rows of the queries longer than a run. Float32 `scores` and
    int32 `rows` have shape (2, rows).
    """
    for item in iter_thread_items(span):
        index, width = indices[item], 1 << shift
        first, end = offsets[query_ids[index]], offsets[query_ids[index] + 1]
        run, buffer = (index - first) >> shift, get_buffer_index(end - first, width)
        other_start, score = min(first + (run ^ 1) * width, end), scores[buffer, index]
        low, high = other_start, min(other_start + width, end)
        while low < high:
            middle = (low + high) >> 1
            other_score = scores[buffer, np.uint64(middle)]
            if other_score > score or (run & 1 and other_score == score):
                low = middle + 1
            else:
                high = middle
        target = index - (run & 1) * width + low - other_start
        scores[1 - buffer, target], rows[1 - buffer, target] = score, rows[buffer, index]


@kernel
def compute_dcg(
    span: WorkRange,
    labels: Array,
    offsets: Array,
    ends: Array,
    gains: Array,
    discounts: Array,
    top_k: int,
    dcg: Array,
) -> None:
    """Write the DCG at `top_k` of float32 (rows,) `labels`, in rank order, to float64 `dcg`.

    `offsets` and `ends` are each query's int64 row range. `gains` and `discounts` are float32,
    indexed by label and by rank.
    """
    for query in iter_thread_items(span):
        total = 0.0
        for rank in range(min(top_k, ends[query] - offsets[query])):
            gain = get_label_gain(labels[offsets[query] + rank], gains)
            total += np.float64(gain) * discounts[rank]
        dcg[query] = total


@kernel
def mask_scores(span: WorkRange, scores: Array, row_weights: Array, masked: Array) -> None:
    """Copy float32 (rows,) `scores` to `masked`, with -inf where `row_weights` is 0."""
    for row in iter_thread_items(span):
        masked[row] = scores[row] if row_weights[row] else np.float32(-math.inf)


class QueryGroups:
    """Query q has rows offsets[q] to offsets[q + 1]. `weights` is empty if all are 1.

    Rows whose `row_weights` are 0 are sorted last, from ends[q], and are excluded from the query.
    `is_active` is 0 for a query that has only such rows, and empty if no row has weight 0.
    """

    def __init__(
        self, device: Device, offsets: np.ndarray, weights: Array, row_weights: Array | None = None
    ) -> None:
        xp = device.xp
        self._device = device
        sizes = np.diff(offsets)
        self.query_count = len(sizes)
        self.row_count = int(offsets[-1])
        self.offsets = xp.asarray(offsets, np.int64)
        self.weights, self.ends = weights, self.offsets[1:]
        self.is_active, self._mask_arrays = xp.empty(0, np.float32), None
        if row_weights is not None and row_weights.size and not row_weights.all():
            active = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(row_weights > 0)])
            counts = xp.diff(active[self.offsets])
            self.ends, self.is_active = self.offsets[:-1] + counts, (counts > 0).astype(np.float32)
            self._mask_arrays = row_weights, xp.empty_like(row_weights)
        self._max_size = int(sizes.max(initial=1))
        self.discounts = xp.asarray(1 / np.log2(np.arange(self._max_size) + 2), np.float32)
        self._query_ids = xp.empty(self.row_count, np.int32)
        query_ids = xp.arange(self.query_count, dtype=np.int64)
        device.run_kernel(
            fill_segment_sequences, self.query_count, self.offsets, query_ids, 0, self._query_ids
        )
        self._tile_size = tile_size = SORT_TILE_ROWS[device.device_type]
        long_queries = np.flatnonzero(sizes > tile_size)
        long_queries = long_queries[
            np.argsort(-sizes[long_queries])
        ]  # so that each merge pass covers a prefix
        self._long_rows = xp.empty(int(sizes[long_queries].sum()), np.int32)
        if len(long_queries):
            segments = np.append(0, np.cumsum(sizes[long_queries])), offsets[long_queries]
            bounds, initial = (xp.asarray(array, np.int64) for array in segments)
            device.run_kernel(
                fill_segment_sequences, len(long_queries), bounds, initial, 1, self._long_rows
            )
        shifts = range(tile_size.bit_length() - 1, (self._max_size - 1).bit_length())
        self._merges = [(shift, int(sizes[sizes > 1 << shift].sum())) for shift in shifts]
        # An array with no columns would not be typed as contiguous.
        shape = 1 + bool(len(long_queries)), max(self.row_count, 1)
        self._buffers = xp.zeros(shape, np.float32), xp.zeros(shape, np.int32)
        # The result of `sort_rows`: the score and the row index at each rank of each query.
        self.sorted_scores, self.sorted_rows = (b[0, : self.row_count] for b in self._buffers)

    @property
    def sorted_queries(self) -> SortedQueries:
        """Views of the result of `sort_rows`, as a kernel argument."""
        return SortedQueries(self.offsets, self.ends, self.sorted_scores, self.sorted_rows)

    def sort_rows(self, scores: Array) -> None:
        """Set `sorted_scores` and `sorted_rows`, by descending float32 (rows,) `scores`."""
        run, queries = self._device.run_kernel, (self._query_ids, self.offsets)
        if self._mask_arrays:
            run(mask_scores, self.row_count, scores, *self._mask_arrays)
            scores = self._mask_arrays[1]
        run(
            sort_query_tiles,
            self.row_count,
            scores,
            *queries,
            self._tile_size,
            *self._buffers,
            cost=16,
        )
        for shift, count in self._merges:
            run(merge_sorted_runs, count, self._long_rows, *queries, shift, *self._buffers, cost=16)

    def compute_ideal_dcg(self, gains: Array, top_k: int) -> Array:
        """Return each query's ideal DCG at `top_k` with `gains`. Call `sort_rows(labels)` first."""
        ideal = self._device.xp.empty(self.query_count)
        arrays = self.sorted_scores, self.offsets, self.ends, gains, self.discounts
        self._device.run_kernel(compute_dcg, self.query_count, *arrays, top_k, ideal)
        return ideal
