"""Builds a linear model's pages. Training rows are sent to the worker that owns their minibatch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.data.block import Block
from tallyboost.devices.primitives import Array
from tallyboost.engine.dataset.pages import build_role_buffers
from tallyboost.engine.dataset.row_hash import compute_row_hashes
from tallyboost.engine.dataset.shuffle import RowExchange
from tallyboost.engine.events import Event, emit
from tallyboost.engine.linear.minibatches import MinibatchSchedule
from tallyboost.engine.store.page_store import (
    STATE_GROUP,
    Buffers,
    Page,
    PageStore,
    RowCosts,
    is_spilled,
    read_buffer,
)
from tallyboost.model.linear import LinearModel
from tallyboost.objectives.pointwise import apply_positive_weight
from tallyboost.predictor.linear_rows import LinearRowEncoder

LINEAR_ROW_STATE_BYTES = 32  # per row, without its margins


def estimate_linear_row_bytes(model: LinearModel, mean_entry_count: float) -> RowCosts:
    """Return the costs of `model`'s rows, which average `mean_entry_count` sparse entries."""
    return {
        STATE_GROUP: LINEAR_ROW_STATE_BYTES + 4 * model.objective.output_count,
        "dense_values": 4 * model.encoded_features.dense_count,
        "sparse_entries": int(8 * mean_entry_count + 0.999),
    }


class LinearPageBuilder:
    """Appends the rows that `encoder` produces to pages, with row hashes if `stores_hashes`."""

    def __init__(
        self,
        communicator: Communicator,
        store: PageStore,
        model: LinearModel,
        encoder: LinearRowEncoder,
        stores_hashes: bool,
    ) -> None:
        self._device, self._communicator, self._store = communicator.device, communicator, store
        self._model, self._encoder, self._stores_hashes = model, encoder, stores_hashes
        self._lengths: Counter[tuple[Page, str]] = Counter()  # elements written to each buffer
        self.shuffled_row_count = 0

    def build_local_pages(self, blocks: Iterable[Block]) -> list[Page]:
        """Return a page for each of `blocks`."""
        pages = []
        for block in blocks:
            rows = self._encode_block(block, None)
            pages.append(
                self._create_page(rows, block.row_count, len(rows.get("sparse_entries", ())) // 2)
            )
            self._append_rows(pages[-1], rows)
        return pages

    def build_step_pages(
        self,
        blocks: Iterator[Block],
        empty_block: Block,
        schedule: MinibatchSchedule,
        entry_counts: np.ndarray,
    ) -> list[list[Page]]:
        """Shuffle `blocks`, and return this worker's pages for each step of `schedule`.

        `empty_block` determines the dtypes, and `entry_counts` has each minibatch's sparse entries.
        A page contains the minibatches of consecutive partitions. Its rows are in arrival order,
        and its "slot_rows" buffer lists each minibatch's row indices, with -1 in an empty slot.
        """
        device, communicator, xp = self._device, self._communicator, self._device.xp
        world_size, partition_count = communicator.world_size, schedule.partition_count
        bounds = [partition_count * rank // world_size for rank in range(world_size + 1)]
        widths = communicator.all_gather(max(self._store.rows_per_page // schedule.batch_size, 1))
        # Every page's range of minibatches, by rank and then by step.
        page_ranges = [
            [
                (step_start + start, step_start + min(start + width, high))
                for step_start in range(0, schedule.batch_count, partition_count)
                for start in range(low, high, width)
            ]
            for (low, high), width in zip(itertools.pairwise(bounds), widths, strict=True)
        ]
        # Each page's rank, and its index there.
        addresses = [(rank, i) for rank in range(world_size) for i in range(len(page_ranges[rank]))]
        batch_pages, first_slots = np.empty((2, schedule.batch_count), np.int64)
        for page_index, (low, high) in enumerate(itertools.chain(*page_ranges)):
            batch_pages[low:high] = page_index
            first_slots[low:high] = np.arange(high - low) * schedule.batch_size
        batch_pages = xp.asarray(batch_pages.astype(np.min_scalar_type(len(addresses))))
        routing = schedule, batch_pages, xp.asarray(first_slots), len(addresses)
        ranges, sizes = page_ranges[communicator.rank], schedule.compute_batch_sizes(device).ravel()
        templates = self._encode_training_block(empty_block, None) | {
            "slots": xp.empty(0, np.int32)
        }
        pages = [
            self._create_page(
                templates, int(sizes[low:high].sum()), int(entry_counts[low:high].sum())
            )
            for low, high in ranges
        ]
        while any(communicator.all_gather(bool(block := next(blocks, None)))):
            self._exchange_rows(
                self._partition_block(block, *routing) if block else {}, addresses, pages
            )
        for page, (low, high) in zip(pages, ranges, strict=True):
            self._index_minibatches(page, (high - low) * schedule.batch_size)
        count = len(pages) // schedule.step_count
        return [pages[step * count : (step + 1) * count] for step in range(schedule.step_count)]

    def _partition_block(
        self,
        block: Block,
        schedule: MinibatchSchedule,
        batch_pages: Array,
        first_slots: Array,
        page_count: int,
    ) -> dict[int, Buffers]:
        """Return the rows of `block` by page index, for the pages of all workers."""
        xp, width = self._device.xp, self._model.encoded_features.dense_count
        batch_indices = schedule.assign_rows(self._device, block.first_row, block.row_count)
        row_pages = batch_pages[batch_indices]
        order = xp.argsort(row_pages, kind="stable")
        row_indices = xp.arange(block.first_row, block.first_row + block.row_count)
        slots = first_slots[batch_indices] + row_indices // schedule.batch_count
        rows = self._encode_training_block(block, order) | {"slots": slots.astype(np.int32)[order]}
        offsets = xp.searchsorted(
            row_pages[order], xp.arange(page_count + 1).astype(row_pages.dtype)
        )
        row_offsets = entry_offsets = offsets.tolist()
        if "row_ends" in rows:
            entry_offsets = xp.concatenate([xp.zeros(1, np.int64), rows["row_ends"]])[
                offsets
            ].tolist()
        batches = {}
        for index, (start, stop) in enumerate(itertools.pairwise(row_offsets)):
            if start < stop:
                slices = {
                    "dense_values": slice(start * width, stop * width),
                    "sparse_entries": slice(2 * entry_offsets[index], 2 * entry_offsets[index + 1]),
                }
                batches[index] = {n: a[slices.get(n, slice(start, stop))] for n, a in rows.items()}
                if "row_ends" in rows:
                    batches[index]["row_ends"] = batches[index]["row_ends"] - entry_offsets[index]
        return batches

    def _exchange_rows(
        self, batches: dict[int, Buffers], addresses: list[tuple[int, int]], pages: Sequence[Page]
    ) -> None:
        """Send `batches` to their pages' `addresses`, and append the received rows to `pages`."""
        device, exchange = self._device, RowExchange[int](self._communicator)
        for page_index, rows in batches.items():
            rank, local_index = addresses[page_index]
            exchange.enqueue_rows(rank, local_index, rows)
            self.shuffled_row_count += len(rows["label"]) * (rank != self._communicator.rank)
        for received in exchange.exchange_rows():
            nbytes = 0  # which selects this thread
            if not device.has_thread_affinity:
                nbytes = sum(a.nbytes for _, b in received for a in b.values())
            device.map(lambda batch: self._append_rows(pages[batch[0]], batch[1]), received, nbytes)
        emit(Event.ROWS_SHUFFLED)

    def _encode_training_block(self, block: Block, order: Array | None) -> Buffers:
        rows = self._encode_block(block, order)
        if (factor := self._model.objective.options.scale_pos_weight) != 1:
            rows["label"], weights = apply_positive_weight(rows["label"], np.float32(factor))
            rows["weight"] = weights * rows.get("weight", np.float32(1))
        return rows

    def _encode_block(self, block: Block, order: Array | None) -> Buffers:
        rows = build_role_buffers(self._device, block, self._model)
        if (offsets := self._model.objective.get_margin_offsets(block.role_values)) is not None:
            rows["base_margin"] = offsets
        needs_hashes = self._stores_hashes or self._encoder.masked_vocabularies
        row_hashes = compute_row_hashes(self._device, block, 0) if needs_hashes else None
        if self._stores_hashes:
            rows["row_hashes"] = row_hashes
        rows = rows if order is None else {name: array[order] for name, array in rows.items()}
        return rows | self._encoder.encode_block(block, order, row_hashes)

    def _create_page(self, templates: Buffers, row_count: int, entry_count: int) -> Page:
        device, store, model = self._device, self._store, self._model
        costs = estimate_linear_row_bytes(model, entry_count / max(row_count, 1))
        page = store.create_page(row_count, costs, None)
        lengths = {
            "dense_values": row_count * model.encoded_features.dense_count,
            "sparse_entries": 2 * entry_count,
        }
        for name, array in templates.items():
            if lengths.get(name, 1):
                store.allocate_buffer(
                    device, page, name, (lengths.get(name, row_count),), array.dtype
                )
        margin_shape = model.objective.output_count, row_count
        store.allocate_buffer(device, page, "margin", margin_shape, np.float32)
        return page

    def _append_rows(self, page: Page, rows: Buffers) -> None:
        device, entry_count = self._device, self._lengths[page, "sparse_entries"] // 2
        for name, array in rows.items():
            if not len(array):
                continue
            buffer, start = page.buffers[name], self._lengths[page, name]
            array = array + entry_count if name == "row_ends" else array
            if is_spilled(buffer):
                buffer.write(device.to_host(array), 0, start)
            else:
                buffer[start : start + len(array)] = device.xp.asarray(array)
            self._lengths[page, name] = start + len(array)

    def _index_minibatches(self, page: Page, slot_count: int) -> None:
        """Replace each row's slot by the inverse mapping, each slot's row."""
        xp, slots = self._device.xp, read_buffer(page.buffers.pop("slots"))
        slot_rows = xp.full(slot_count, -1, np.int32)
        slot_rows[xp.asarray(slots)] = xp.arange(page.row_count)
        self._store.allocate_buffer(self._device, page, "slot_rows", (slot_count,), np.int32)
        self._append_rows(page, {"slot_rows": slot_rows})
