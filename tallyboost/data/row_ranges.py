"""Sets of a dataset's rows, as (n, 2) arrays of ascending, disjoint [start, stop) ranges."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

EMPTY_RANGES = np.empty((0, 2), np.int64)


def merge_ranges(parts: Iterable[ArrayLike]) -> np.ndarray:
    """Return the union of `parts`, each an array of [start, stop) ranges."""
    ranges = np.concatenate([EMPTY_RANGES, *(np.reshape(part, (-1, 2)) for part in parts)])
    if not len(ranges):
        return EMPTY_RANGES
    starts, stops = np.sort(ranges, axis=0).T
    gaps = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, gaps)], stops[np.append(gaps, True)]], axis=1)


def count_range_rows(ranges: np.ndarray) -> int:
    """Return the number of rows in `ranges`."""
    return int(np.diff(ranges).sum())


def contains_ranges(ranges: np.ndarray, starts: ArrayLike, stops: ArrayLike) -> np.ndarray:
    """Return, for each pair of `starts` and `stops`, whether `ranges` contains all its rows."""
    ends = np.append(-1, ranges[:, 1])
    return ends[np.searchsorted(ranges[:, 0], starts, "right")] >= np.asarray(stops)


def find_overlapping(ranges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return those of `ranges` that intersect [`start`, `stop`)."""
    first = np.searchsorted(ranges[:, 1], start, "right")
    return ranges[first : np.searchsorted(ranges[:, 0], stop)]
