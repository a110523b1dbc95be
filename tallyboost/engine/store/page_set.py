"""Presents a dataset's pages as the `RowState`s that objectives and metrics read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tallyboost.engine.store.page_store import Page
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer, PageView
from tallyboost.objectives.query_groups import QueryGroups
from tallyboost.objectives.rows import RowState

ROW_BUFFERS = ("label", "weight", "group_weight", "margin", "row_hashes", "label_shift")
ROW_READ_ACCESS = BufferAccess(ROW_BUFFERS)


class PageSet:
    """Caches the `RowState` of each page whose `ROW_BUFFERS` are resident; rebuilds the others."""

    def __init__(self, streamer: PageStreamer, pages: Sequence[Page]) -> None:
        self.streamer, self.pages = streamer, pages
        self._device = streamer.device
        self._cache = {
            page: self._build_rows(PageView(page, 0, page.buffers, {}))
            for page in pages
            if not ROW_READ_ACCESS.get_nonresident_buffers(page)
        }

    @property
    def is_resident(self) -> bool:
        return len(self._cache) == len(self.pages)

    def __iter__(self) -> Iterator[RowState]:
        return map(self.get_rows, self.streamer.iter_pages(self.pages, ROW_READ_ACCESS))

    def get_rows(self, view: PageView) -> RowState:
        """Return the rows of `view`, which must include the `ROW_BUFFERS`."""
        return self._cache[view.page] if view.page in self._cache else self._build_rows(view)

    def bind_rows(self, bind: Callable[[RowState], Callable[[], None]]) -> Callable[[], None]:
        """Return a function that runs `bind(rows)()` on every page, as a graph if resident."""
        run = self.bind_views(lambda view: bind(self.get_rows(view)), ROW_READ_ACCESS)
        if not self.is_resident:
            return run
        run_graph = self._device.create_graph_runner()
        return lambda: run_graph(None, run)

    def bind_views(
        self, bind: Callable[[PageView], Callable[[], None]], access: BufferAccess
    ) -> Callable[[], None]:
        """Return a function that runs `bind(view)()` on every page.

        `access` may name only buffers of the state group.
        """
        calls = {page: bind(PageView(page, 0, page.buffers, {})) for page in self._cache}
        return lambda: self.streamer.for_each_page(
            self.pages, access, lambda view: (calls.get(view.page) or bind(view))()
        )

    def _build_rows(self, view: PageView) -> RowState:
        xp, arrays, offsets = self._device.xp, view.arrays, view.page.query_offsets
        empty, queries = xp.empty(0, np.float32), None
        if offsets is not None:
            per_row = arrays.get("group_weight")
            query_weights = empty if per_row is None else per_row[xp.asarray(offsets[:-1])]
            queries = QueryGroups(self._device, offsets, query_weights, arrays.get("weight"))
        weights, row_hashes = arrays.get("weight", empty), arrays.get("row_hashes")
        return RowState(
            arrays["label"],
            weights,
            arrays["margin"],
            queries,
            row_hashes,
            arrays.get("label_shift"),
        )
