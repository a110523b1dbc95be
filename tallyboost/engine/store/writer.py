"""Fills new pages with rows that arrive in any order."""

from __future__ import annotations

import itertools

import numpy as np

from tallyboost.devices import Device
from tallyboost.engine.store.page_store import (
    DISK_TIER,
    Buffers,
    Page,
    PageStore,
    RowCosts,
    is_spilled,
)
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives.query_groups import MAX_QUERY_ROWS

TARGET_INDICES_BUFFER = "target_indices"  # each row's final index, in arrival order


class PageWriter:
    """Allocates pages for `row_count` rows, with the dtypes and shapes of the empty `templates`.

    A worker without rows gets one empty page. Each pass writes the same rows in the same order,
    with other buffers or features. Random writes to disk are too slow, so a page with a spilled
    group appends its rows in arrival order, and is sorted by `finish`.
    """

    def __init__(
        self,
        device: Device,
        store: PageStore,
        templates: Buffers,
        costs: RowCosts,
        row_count: int,
        query_offsets: np.ndarray | None,
    ) -> None:
        self._device = device
        self._page_offsets = compute_page_offsets(row_count, store.rows_per_page, query_offsets)
        self._pages = []
        for start, stop in itertools.pairwise(self._page_offsets.tolist()):
            offsets = None
            if query_offsets is not None:
                first, last = np.searchsorted(query_offsets, (start, stop))
                offsets = query_offsets[first : last + 1] - start
            page = store.create_page(stop - start, costs, offsets)
            for name, template in templates.items():
                shape = (*template.shape[:-1], page.row_count)
                store.allocate_buffer(device, page, name, shape, template.dtype)
            if offsets is not None and DISK_TIER in page.tiers.values():
                targets = store.spill_file.allocate_array((page.row_count,), np.dtype(np.uint32))
                page.buffers[TARGET_INDICES_BUFFER] = targets
            self._pages.append(page)
        self._unsorted_pages: set[Page] = set()
        self.begin_pass(0)

    def begin_pass(self, first_feature: int) -> None:
        """Start a pass whose column-major bins are those of the features from `first_feature`."""
        self._first_feature = first_feature
        self._written_counts = dict.fromkeys(self._pages, 0)

    def write_range(self, first_row: int, row_count: int, buffers: Buffers) -> None:
        """Write the `row_count` rows of `buffers` from this worker's row index `first_row`."""
        offsets, end = self._page_offsets, first_row + row_count
        for index in range(np.searchsorted(offsets, first_row, "right") - 1, len(self._pages)):
            start, stop = max(offsets[index], first_row), min(offsets[index + 1], end)
            if start >= stop:
                break
            rows = {n: a[..., start - first_row : stop - first_row] for n, a in buffers.items()}
            targets = slice(start - offsets[index], stop - offsets[index])
            self._write_rows(self._pages[index], targets, rows)

    def scatter_rows(self, targets: np.ndarray, buffers: Buffers) -> None:
        """Write the rows of `buffers` to this worker's row indices `targets`."""
        page_indices = np.searchsorted(self._page_offsets, targets, "right") - 1
        order = np.argsort(page_indices, kind="stable")
        for selected in np.split(order, np.flatnonzero(np.diff(page_indices[order])) + 1):
            index, is_all = page_indices[selected[0]], len(selected) == len(order)
            rows = buffers if is_all else select_rows(self._device, buffers, selected)
            page_targets = targets[selected] - self._page_offsets[index]
            self._write_rows(self._pages[index], page_targets, rows)

    def finish(self) -> list[Page]:
        """Sort the pages that were written in arrival order, and return all pages."""
        for page in self._pages:
            targets = page.buffers.pop(TARGET_INDICES_BUFFER, None)
            if page in self._unsorted_pages:
                self._permute_rows(page, np.argsort(targets.read()))
        return self._pages

    def _write_rows(self, page: Page, targets: slice | np.ndarray, buffers: Buffers) -> None:
        if TARGET_INDICES_BUFFER in page.buffers:
            final = (
                np.arange(targets.start, targets.stop) if isinstance(targets, slice) else targets
            )
            targets = slice(self._written_counts[page], self._written_counts[page] + len(final))
            self._written_counts[page] = targets.stop
            page.buffers[TARGET_INDICES_BUFFER].write(final, 0, targets.start)
            if (final != np.arange(targets.start, targets.stop)).any():
                self._unsorted_pages.add(page)
        elif not isinstance(targets, slice):
            targets = self._device.xp.asarray(targets)
        for name, array in buffers.items():
            buffer, first = page.buffers[name], self._first_feature * (name == "column_major_bins")
            if is_spilled(buffer):
                assert isinstance(targets, slice)
                buffer.write(self._device.to_host(array), first, int(targets.start))
            else:
                destination = buffer[first : first + len(array)] if array.ndim > 1 else buffer
                destination[..., targets] = array

    def _permute_rows(self, page: Page, order: np.ndarray) -> None:
        for buffer in page.buffers.values():
            if is_spilled(buffer):
                buffer.write(buffer.read().take(order, axis=-1))
            else:
                buffer[...] = buffer.copy().take(self._device.xp.asarray(order), axis=-1)


def compute_page_offsets(
    row_count: int, page_rows: int, query_offsets: np.ndarray | None
) -> np.ndarray:
    """Return each page's first row, then `row_count`: every `page_rows`, rounded up to a query."""
    offsets = np.arange(page_rows, row_count, page_rows)
    if query_offsets is not None:
        if (max_query_rows := np.diff(query_offsets).max(initial=0)) > MAX_QUERY_ROWS:
            raise TallyboostError(
                f"A query has {max_query_rows:,} rows, and the limit is {MAX_QUERY_ROWS:,}. "
                "Check that group names the query id column."
            )
        offsets = np.unique(query_offsets[np.searchsorted(query_offsets, offsets)])
    return np.array([0, *offsets[offsets < row_count], row_count])


def select_rows(device: Device, buffers: Buffers, row_indices: np.ndarray) -> Buffers:
    """Return a copy of the rows of `buffers` at `row_indices`."""
    row_indices = device.xp.asarray(row_indices)
    return {name: array.take(row_indices, axis=-1) for name, array in buffers.items()}
