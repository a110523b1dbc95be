"""The per-page row state that objectives and metrics read, and its dataset-wide sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tallyboost.collective.reductions import ExactSums, Reducer
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives.query_groups import QueryGroups

PageTask = Callable[[], None]
GradientWriter = Callable[[Array, Array], None]  # writes packed pairs and exponent histograms


@dataclass
class RowState:
    """The labels, weights and current margins of one page, as device arrays."""

    label: Array  # float32; classes are numbered from 0
    weight: Array  # float32, including the query weight; empty if all weights are 1
    margin: Array  # float32 (outputs, rows)
    queries: QueryGroups | None
    row_hashes: Array | None = None  # a random uint32 for each training row
    shift: Array | None = None  # float64, subtracted from labels; see `Objective.label_shift`

    def __len__(self) -> int:
        return len(self.label)


class RowPages(Protocol):
    """A worker's pages, which need not fit in memory.

    On a GPU two consecutive pages may run concurrently, so kernels update shared arrays with
    `atomic_add`, and scratch buffers belong to one page's binding.
    """

    def __iter__(self) -> Iterator[RowState]:
        """Yield each page, which is valid until the next is yielded."""

    def bind_rows(self, bind: Callable[[RowState], PageTask]) -> PageTask:
        """Return a function that runs `bind(rows)()` for every page.

        Bindings may be cached and captured in a CUDA graph, so a task may only launch kernels on
        preallocated arrays.
        """


@dataclass(frozen=True)
class DatasetTotals:
    """Exact sums over all workers' rows, which are constant during training."""

    weight: float
    weighted_label: float
    query_weight: float
    query_count: int  # of queries that have a row with positive weight
    weighted_square: float = 0.0  # of the labels
    weighted_shift: float = 0.0  # see `RowState.shift`
    weighted_row_count: int = 0  # of rows with positive weight; 0 if the dataset is unweighted

    @staticmethod
    def from_pages(device: Device, reducer: Reducer, pages: RowPages, name: str) -> DatasetTotals:
        """Sum over every worker's `pages`. `name` identifies the dataset in error messages."""
        sums, ones = ExactSums(device, 7), device.xp.empty(0, np.float32)
        for rows in pages:
            sums.add(0, len(rows), ones, rows.weight)
            sums.add(1, len(rows), rows.label, rows.weight)
            if queries := rows.queries:
                sums.add(2, queries.query_count, queries.is_active, queries.weights)
                sums.add(3, queries.query_count, queries.is_active, ones)
            with np.errstate(over="ignore"):
                sums.add(4, len(rows), rows.label * rows.label, rows.weight)
            if rows.shift is not None:
                sums.add(5, len(rows), rows.shift.astype(np.float32), rows.weight)
            if rows.weight.size:
                sums.add(6, len(rows), np.sign(rows.weight), ones)
        wait_for_sums = sums.allreduce_async(reducer)
        weight, label, query_weight, query_count, square, shift, active_count = wait_for_sums()
        if weight == 0:
            raise TallyboostError(f"Every row of {name} has weight 0.")
        return DatasetTotals(
            weight, label, query_weight, int(query_count), square, shift, int(active_count)
        )
