"""Pages of typed buffers, and the store that assigns them to memory tiers.

A page's buffers form up to three groups, each with a separate tier. The groups that are read most
often for their size get the fastest tier first: the rows' state, then for trees the row-major and
the column-major bins, or for a linear model the dense values and the sparse entries.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import DTypeLike

from tallyboost.collective.communicator import Transport
from tallyboost.data.row_ranges import merge_ranges
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.store.budget import MemoryBudget
from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import to_local_path
from tallyboost.io.spill import SpilledArray, SpillFile
from tallyboost.params.definitions import Params

DEVICE_TIER, HOST_TIER, DISK_TIER = "device", "host", "disk"
STATE_GROUP = "state"  # every buffer that is not a group by itself
TREE_GROUPS = ("row_major_bins", "column_major_bins")
LINEAR_GROUPS = ("dense_values", "sparse_entries")
BUFFER_GROUPS = (STATE_GROUP, *TREE_GROUPS, *LINEAR_GROUPS)
USABLE_MEMORY_FRACTION = 0.97  # of a budget: allocators round sizes up
TRANSFER_SLOT_COUNT = 2  # concurrent page transfers
MAX_PAGE_ROWS = 1 << 30  # row indices within a page have 32 bits
MIN_PAGE_ROWS = 1024
MAX_PAGE_BYTES = 1 << 29  # of a page that may be streamed

RowCosts = Mapping[str, int]  # bytes per row by group, including buffers allocated later
Buffers = dict[str, Array]  # by name; the last axis indexes rows
RowRanges = list[np.ndarray | SpilledArray]  # int64 (range_count, 2) arrays of dataset rows


@dataclass(eq=False)
class Page:
    row_count: int
    row_costs: RowCosts
    tiers: dict[str, str]  # by group
    query_offsets: np.ndarray | None  # a query never spans pages
    buffers: Buffers = field(default_factory=dict)  # a `SpilledArray` for each in the disk tier

    def get_tier(self, name: str) -> str:
        """Return the tier of the buffer `name`."""
        return self.tiers[name if name in BUFFER_GROUPS else STATE_GROUP]


class PageStore:
    """One worker's pages for one job. It may outlive the `Device` that allocated them."""

    def __init__(
        self, budget: MemoryBudget, spill_directory: str | None, has_device_memory: bool
    ) -> None:
        self.budget, self.has_device_memory = budget, has_device_memory
        # By dataset index: the finished pages, and the dataset rows that they contain.
        self.pages: dict[int, list[Page]] = defaultdict(list)
        self._row_ranges: dict[int, RowRanges] = defaultdict(list)
        self._overlays: dict[Page, Page] = {}
        self.rows_per_page = MAX_PAGE_ROWS
        self._quotas: dict[str, dict[str, float]] | None = None  # None if everything is resident
        self._spill_directory = spill_directory
        self._spill_file: SpillFile | None = None
        self.trim_memory: Callable[[], None] = lambda: None  # the last device's `release_memory`

    def close(self) -> None:
        """Free all buffers and the spill file."""
        # After a failure, the traceback still refers to the pages.
        for page in itertools.chain(*self.pages.values(), self._overlays.values()):
            page.buffers.clear()
        self.pages.clear()
        self._overlays.clear()
        if self._spill_file:
            self._spill_file.close()
        self.trim_memory()

    def add_pages(self, dataset_index: int, pages: list[Page], row_ranges: RowRanges) -> None:
        """Register finished `pages`, which contain `row_ranges` of dataset `dataset_index`."""
        pages = self.pages[dataset_index] + pages
        self.pages[dataset_index] = [page for page in pages if page.row_count] or pages[:1]
        self._row_ranges[dataset_index] += row_ranges

    def open_overlay(self, page: Page) -> Page:
        """Return a page that shares the buffers and tiers of `page`, and can be given more buffers.

        It retains those added earlier, so that a new attempt need not allocate them again.
        """
        overlay = self._overlays.setdefault(page, replace(page, buffers={}))
        overlay.buffers |= page.buffers
        return overlay

    def clear_overlays(self) -> None:
        """Free the memory of all overlays. Their spill file space stays allocated, for reuse."""
        for overlay in self._overlays.values():
            overlay.buffers = {n: b for n, b in overlay.buffers.items() if is_spilled(b)}

    @property
    def row_ranges(self) -> dict[int, np.ndarray]:
        """The merged ranges of the stored rows, by dataset index."""
        return {
            index: merge_ranges(map(read_buffer, arrays))
            for index, arrays in self._row_ranges.items()
        }

    @property
    def bytes_by_tier(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for page in itertools.chain(*self.pages.values()):
            for group, tier in page.tiers.items():
                totals[tier] += page.row_count * page.row_costs[group]
        return totals

    @property
    def spill_file(self) -> SpillFile:
        self._spill_file = self._spill_file or SpillFile(self._spill_directory)
        return self._spill_file

    def get_available_bytes(self, reserved_bytes: int = 0) -> int:
        """Return the device memory that remains for new pages, less `reserved_bytes`."""
        usable = int(USABLE_MEMORY_FRACTION * self.budget.device_bytes) - reserved_bytes
        return usable - self.budget.workspace_bytes - self.bytes_by_tier[DEVICE_TIER]

    def plan_memory(self, demands: Sequence[tuple[int, RowCosts]], reserved_bytes: int) -> None:
        """Set the page size and each group's tier quotas, excluding `reserved_bytes` of the device.

        `demands` has the approximate row count and the row costs of each dataset.
        """
        required = {
            group: sum(row_count * costs.get(group, 0) for row_count, costs in demands)
            for group in BUFFER_GROUPS
        }
        budget, device_bytes = self.budget, self.get_available_bytes(reserved_bytes)
        if sum(required.values()) <= device_bytes:
            self._quotas, self.rows_per_page = None, MAX_PAGE_ROWS
            return
        page_bytes = min(budget.batch_bytes // TRANSFER_SLOT_COUNT, MAX_PAGE_BYTES)
        row_bytes = max(sum(costs.values()) for _, costs in demands)
        self.rows_per_page = max(page_bytes // row_bytes // MIN_PAGE_ROWS, 1) * MIN_PAGE_ROWS
        free = {DEVICE_TIER: float(max(device_bytes, 0))}
        if self.has_device_memory:
            host_bytes = budget.host_bytes - budget.host_workspace_bytes
            free[HOST_TIER] = max(host_bytes - self.bytes_by_tier[HOST_TIER], 0)
        self._quotas = {group: {} for group in BUFFER_GROUPS}
        for group in BUFFER_GROUPS:
            remaining = 1.02 * required[group]  # the query shuffle changes a worker's row count
            # A page that exceeds the rest of one tier's quota goes entirely to the next tier.
            unusable = self.rows_per_page * max(costs.get(group, 0) for _, costs in demands)
            for tier in free:
                self._quotas[group][tier] = quota = min(remaining, free[tier])
                free[tier] -= quota
                remaining = 0 if quota == remaining else remaining - quota + min(quota, unusable)

    def create_page(
        self, row_count: int, costs: RowCosts, query_offsets: np.ndarray | None
    ) -> Page:
        """Return a page without buffers, and charge `row_count` rows of `costs` to the quotas."""
        tiers = {group: self._select_tier(group, row_count * cost) for group, cost in costs.items()}
        return Page(row_count, costs, tiers, query_offsets)

    def allocate_buffer(
        self, device: Device, page: Page, name: str, shape: tuple[int, ...], dtype: DTypeLike
    ) -> None:
        """Give `page` an uninitialized buffer `name`, unless one of `shape` and `dtype` exists."""
        existing, dtype = page.buffers.get(name), np.dtype(dtype)
        if existing is not None and (existing.shape, existing.dtype) == (shape, dtype):
            return
        if page.get_tier(name) == DEVICE_TIER:
            page.buffers[name] = device.xp.empty(shape, dtype)
        elif page.get_tier(name) == HOST_TIER:
            _, mapped = device.allocate_host_mapped(math.prod(shape) * dtype.itemsize)
            page.buffers[name] = mapped.view(dtype).reshape(shape)
        else:
            page.buffers[name] = self.spill_file.allocate_array(shape, dtype)

    def _select_tier(self, group: str, nbytes: int) -> str:
        if self._quotas is None or not nbytes:
            return DEVICE_TIER
        for tier, quota in self._quotas[group].items():
            if quota >= nbytes:
                self._quotas[group][tier] -= nbytes
                return tier
        return DISK_TIER


def is_spilled(buffer: Array | SpilledArray) -> bool:
    """Return whether `buffer` is in the disk tier."""
    return isinstance(buffer, SpilledArray)


def read_buffer(buffer: Array | SpilledArray) -> Array:
    """Return `buffer` itself, or a host copy if it is spilled."""
    return buffer.read() if isinstance(buffer, SpilledArray) else buffer


def open_page_store(device: Device, transport: Transport, params: Params) -> PageStore:
    """Return the previous attempt's store, or a new one. The owner of `transport` closes it."""
    if transport.store is None:
        directory = transport.local_directory
        if params.spill_directory:
            directory = str(to_local_path(params.spill_directory, "spill_directory"))
        budget = MemoryBudget.from_params(device, transport, params)
        transport.store = PageStore(budget, directory, device.has_device_memory)
    store = transport.store
    if store.has_device_memory != device.has_device_memory:
        raise TallyboostError(
            f"The job's device type changed to {device.device_type!r} when its workers changed. "
            "Set device='cpu' or device='cuda'."
        )
    device.budget_bytes, store.trim_memory = store.budget.device_bytes, device.release_memory
    return store
