"""Streams non-resident pages through the device, and writes modified buffers back.

Pages alternate between two transfer slots. Each slot has separate buffers, a GPU stream and a disk
thread, so the transfer of one page overlaps the computation on the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from tallyboost.data.row_ranges import merge_ranges
from tallyboost.devices import Device
from tallyboost.devices.base import Stream
from tallyboost.devices.primitives import Array
from tallyboost.engine.store.page_store import (
    DEVICE_TIER,
    TRANSFER_SLOT_COUNT,
    Buffers,
    Page,
    is_spilled,
)
from tallyboost.io.spill import SpilledArray, SpillFile

IO_CHUNK_BYTES = 1 << 23  # long reads and writes are split, so that threads can share them


@dataclass(frozen=True)
class BufferAccess:
    """The names of the buffers that an operation uses. A page may lack any of them."""

    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()
    indices: Mapping[str, Sequence[int]] = field(default_factory=dict)  # used of the first axis
    deferred: tuple[str, ...] = ()  # loaded only into host memory: see `PageView.host_mapped`

    @functools.cached_property
    def buffer_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.reads + self.writes + self.deferred))

    def get_nonresident_buffers(self, page: Page) -> list[str]:
        """Return the names of the used buffers of `page` that are outside the device tier."""
        return [
            n for n in self.buffer_names if n in page.buffers and page.get_tier(n) != DEVICE_TIER
        ]

    def get_byte_ranges(self, name: str, buffer: Array | SpilledArray) -> list[tuple[int, int]]:
        """Return the used (start, stop) byte ranges of `buffer`, whose key is `name`."""
        if name not in self.indices:
            return [(0, buffer.nbytes)]
        return (self._index_ranges[name] * (buffer.nbytes // buffer.shape[0])).tolist()

    @functools.cached_property
    def _index_ranges(self) -> dict[str, np.ndarray]:
        return {
            name: merge_ranges([np.add.outer(indices, (0, 1)).astype(np.int64)])
            for name, indices in self.indices.items()
        }


@dataclass(frozen=True)
class PageView:
    """A page while it is loaded on the device."""

    page: Page
    slot_index: int
    arrays: Buffers  # on the device
    host_mapped: Buffers  # deferred buffers in host memory, from which kernels must fill `arrays`


class PageStreamer:
    """A context manager that loads pages on `device`. It calls `check_aborted` between pages."""

    def __init__(self, device: Device, check_aborted: Callable[[], None]) -> None:
        self.device, self._check_aborted = device, check_aborted
        self._slots = [_TransferSlot(device, index) for index in range(TRANSFER_SLOT_COUNT)]

    def __enter__(self) -> PageStreamer:
        return self

    def __exit__(self, *_: object) -> None:
        for slot in self._slots:
            slot.executor.shutdown(cancel_futures=True)

    @property
    def bytes_transferred(self) -> np.ndarray:
        """The totals of both directions: between host and GPU, and between disk and host."""
        return np.sum([(slot.pcie_bytes, slot.disk_bytes) for slot in self._slots], axis=0)

    def for_each_page(
        self, pages: Sequence[Page], access: BufferAccess, process: Callable[[PageView], None]
    ) -> None:
        """Call `process` on the `access` buffers of `pages`, in any order or concurrently."""
        # The largest transfers start first, so that they overlap the launches for the other pages.
        pages = sorted(pages, key=lambda page: -len(access.get_nonresident_buffers(page)))
        for view, stream in self._iter_views(pages, access):
            with stream:
                process(view)

    def iter_pages(self, pages: Sequence[Page], access: BufferAccess) -> Iterator[PageView]:
        """Yield `pages` in order for the main stream. Each view is valid until the next one."""
        for view, stream in self._iter_views(pages, access):
            stream.join()
            yield view
            stream.fork()

    def _iter_views(
        self, pages: Sequence[Page], access: BufferAccess
    ) -> Iterator[tuple[PageView, Stream]]:
        if not any(map(access.get_nonresident_buffers, pages)):
            yield from ((PageView(page, 0, page.buffers, {}), Stream()) for page in pages)
            return
        slots = self._slots[: len(pages)]
        for slot in slots:
            slot.begin_pass(pages[slot.index :: TRANSFER_SLOT_COUNT], access)
        for index, page in enumerate(pages):
            self._check_aborted()
            slot, next_index = slots[index % TRANSFER_SLOT_COUNT], index + TRANSFER_SLOT_COUNT
            yield slot.load_page(page, access), slot.stream
            slot.write_back(page, pages[next_index : next_index + 1], access)
        for slot in slots:
            slot.end_pass()


class _TransferSlot:
    """The buffers, stream and disk thread that transfer one page at a time."""

    def __init__(self, device: Device, index: int) -> None:
        self._device, self.index, self.stream = device, index, device.create_stream()
        self.executor = ThreadPoolExecutor(1, "tallyboost-disk")
        self._device_buffers: Buffers = {}  # uint8
        # The host memory for disk I/O, as the host addresses it and as the device does.
        self._staging: dict[str, tuple[np.ndarray, Array]] = {}
        self._transfer: Future[None] | None = None
        self._wait_for_device: Callable[[], None] = lambda: None
        self.pcie_bytes = self.disk_bytes = 0

    def begin_pass(self, pages: Sequence[Page], access: BufferAccess) -> None:
        """Reserve the buffers that `access` needs for `pages`, and prefetch the first page."""
        self._wait_for_disk()
        buffers = [(n, p.buffers[n]) for p in pages for n in access.get_nonresident_buffers(p)]
        # Largest first: growing a buffer drops the staging memory that an earlier page needs.
        for name, buffer in sorted(buffers, key=lambda item: -item[1].nbytes):
            self._reserve_buffer(name, buffer)
        self.stream.fork()
        self._start_disk_transfer([], pages[:1], access)

    def load_page(self, page: Page, access: BufferAccess) -> PageView:
        """Start copying the buffers of the prefetched `page` that `access` reads to the device."""
        self._wait_for_disk()
        arrays, host_mapped = dict(page.buffers), {}
        for name in access.get_nonresident_buffers(page):
            buffer = page.buffers[name]
            arrays[name] = _view_like(self._device_buffers[name], buffer)
            if name in access.deferred and self._device.has_device_memory:
                host_mapped[name] = self._get_host_array(name, buffer)
            elif name in access.reads:
                ranges = access.get_byte_ranges(name, buffer)
                self._copy_ranges(arrays[name], self._get_host_array(name, buffer), ranges)
        return PageView(page, self.index, arrays, host_mapped)

    def write_back(self, page: Page, next_pages: Sequence[Page], access: BufferAccess) -> None:
        """Start storing the buffers of `page` that `access` writes, and prefetch `next_pages`."""
        for name in access.get_nonresident_buffers(page):
            if name in access.writes:
                buffer, source = page.buffers[name], self._device_buffers[name]
                ranges = access.get_byte_ranges(name, buffer)
                self._copy_ranges(self._get_host_array(name, buffer), source, ranges)
        self._wait_for_device = self.stream.record_event()
        self._start_disk_transfer([page], next_pages, access)

    def end_pass(self) -> None:
        """Wait for the disk, and make the main stream wait for this slot's."""
        self._wait_for_disk()
        self.stream.join()

    def _reserve_buffer(self, name: str, buffer: Array | SpilledArray) -> None:
        device, buffers = self._device, self._device_buffers
        if name not in buffers or buffers[name].nbytes < buffer.nbytes:
            self._wait_for_device()
            buffers.pop(name, None)
            buffers[name] = device.xp.empty(buffer.nbytes, np.uint8)
            self._staging.pop(name, None)
        if is_spilled(buffer) and name not in self._staging:
            if device.has_device_memory:
                self._staging[name] = device.allocate_host_mapped(buffers[name].nbytes)
            else:
                self._staging[name] = buffers[name], buffers[name]

    def _get_host_array(self, name: str, buffer: Array | SpilledArray) -> Array:
        return _view_like(self._staging[name][1], buffer) if is_spilled(buffer) else buffer

    def _copy_ranges(self, target: Array, source: Array, ranges: list[tuple[int, int]]) -> None:
        if self._device.has_device_memory:
            self.pcie_bytes += sum(stop - start for start, stop in ranges)
            with self.stream:
                self._device.copy_ranges(target, source, ranges)

    def _wait_for_disk(self) -> None:
        if self._transfer:
            self._transfer.result()
            self._transfer = None

    def _start_disk_transfer(
        self, finished_pages: Sequence[Page], next_pages: Sequence[Page], access: BufferAccess
    ) -> None:
        """Write `finished_pages` and read `next_pages`, once the device has released the slot."""
        writes = list(self._iter_chunks(finished_pages, access.writes, access, True))
        reads = list(self._iter_chunks(next_pages, access.reads + access.deferred, access, False))
        wait_for_device = self._wait_for_device

        def transfer_chunks() -> None:
            wait_for_device()
            for chunks in (writes, reads):
                nbytes = sum(chunk[1].nbytes for chunk in chunks)
                self._device.map(lambda chunk: SpillFile.transfer_bytes(*chunk), chunks, nbytes)
                self.disk_bytes += nbytes

        if writes or reads:
            self._transfer = self.executor.submit(transfer_chunks)

    def _iter_chunks(
        self, pages: Sequence[Page], names: Sequence[str], access: BufferAccess, is_write: bool
    ) -> Iterator[tuple[SpillFile, np.ndarray, int, bool]]:
        """Yield the arguments of `SpillFile.transfer_bytes` for the spilled buffers in `names`."""
        for page in pages:
            for name in names:
                if isinstance(buffer := page.buffers.get(name), SpilledArray):
                    for start, stop in access.get_byte_ranges(name, buffer):
                        for offset in range(start, stop, IO_CHUNK_BYTES):
                            memory = self._staging[name][0][offset:stop][:IO_CHUNK_BYTES]
                            yield buffer.file, memory, buffer.offset + offset, is_write


def _view_like(memory: Array, template: Array | SpilledArray) -> Array:
    return memory[: template.nbytes].view(template.dtype).reshape(template.shape)
