"""Scans fragments as encoded batches: chooses the batch size and the decoder, and prefetches."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import pyarrow as pa

from tallyboost.data.column_batch import ColumnBatch, RowOrigin
from tallyboost.devices.base import Device
from tallyboost.devices.cuda.memory import use_memory_pool
from tallyboost.io.encoder import BatchEncoder, EncodedBatch
from tallyboost.io.fragment import CudfOptions, Fragment, ScanOptions
from tallyboost.io.row_size import VALUE_BYTES, ColumnSizes, count_batch_rows, estimate_row_size
from tallyboost.process_settings import set_environment_default

PREFETCH_COUNT = 3  # how many items a thread takes from a generator in one task
TARGET_BATCH_BYTES = 128 << 20  # amortizes the cost of a call, if `max_batch_rows` allows it
DEFAULT_HOST_BYTES = 1 << 30  # for a reader without a budget
# Many small files are read in one call, since Python's overhead per file would dominate.
MIN_COALESCED_FILES, SMALL_FILE_BYTES = 32, 4 << 20
MAX_COALESCED_COLUMNS = 4096  # over all files of a call: Arrow allocates about 10 kB for each
# cuDF has a fixed cost per column per file. If those are many, Arrow reads the short files.
WIDE_SCAN_COLUMNS, MIN_CUDF_FILE_ROWS = 2048, 1 << 16
MIN_CUDF_BYTES = 32 << 20  # per Arrow thread: less does not amortize importing cuDF
MIN_POOL_BYTES = 1 << 30  # a memory pool grows in steps that exceed a smaller budget


@dataclass(frozen=True)
class ScanLimits:
    """The batch lengths and memory budgets of one scan."""

    block_rows: int  # a batch may have this many rows, even above TARGET_BATCH_BYTES
    max_batch_rows: int
    cudf_bytes: int
    prefetch_bytes: int
    host_bytes: int = DEFAULT_HOST_BYTES  # for one batch's text and sparse elements
    column_sizes: ColumnSizes = field(default_factory=dict)


def scan_fragments(
    device: Device, encoder: BatchEncoder, fragments: Sequence[Fragment], limits: ScanLimits
) -> Generator[EncodedBatch]:
    """Yield the rows of `fragments` in order, encoded on `device` by `encoder`, within `limits`."""
    schema, max_rows = encoder.schema, sys.maxsize
    size = estimate_row_size(schema, limits.column_sizes, fragments=fragments)
    column_count = size.value_count + size.element_count or 1
    if size.variable_input_bytes:
        max_rows = count_batch_rows(limits.host_bytes, size.variable_input_bytes)
    max_batch_rows = min(limits.max_batch_rows, max_rows)
    target_rows = max(TARGET_BATCH_BYTES // size.decoding_bytes, limits.block_rows)
    batch_rows = min(target_rows, max_batch_rows)
    options = ScanOptions(schema.columns, schema.list_lengths, schema.text_features)
    stored_bytes = size.stored_bytes * sum(fragment.row_count for fragment in fragments)
    is_large = stored_bytes >= MIN_CUDF_BYTES * device.thread_count
    if device.has_cudf and (is_large or "pylibcudf" in sys.modules):
        numeric = frozenset(schema.columns) - schema.categorical_set - {schema.roles.group}
        max_cudf_rows = min(limits.cudf_bytes // (VALUE_BYTES * max(len(numeric), 1)), max_rows)
        min_cudf_rows = MIN_CUDF_FILE_ROWS * (len(fragments) * column_count >= WIDE_SCAN_COLUMNS)
        cudf = CudfOptions(numeric, min_cudf_rows, max_cudf_rows, max_batch_rows)
        options = replace(options, cudf=cudf)
    is_one_batch = len(fragments) == 1 and fragments[0].row_count <= batch_rows
    prefetch_bytes = 0 if device.thread_count == 1 or is_one_batch else limits.prefetch_bytes

    def encode_batch(batch: ColumnBatch, fragment: Fragment) -> EncodedBatch:
        if 2 * PREFETCH_COUNT * batch_rows > max_rows:
            pa.default_memory_pool().release_unused()  # or the pool retains several batches
        return encoder.encode(batch, RowOrigin([fragment.name]))

    def encode_group(group: list[Fragment]) -> Generator[EncodedBatch]:
        if len(group) > 1 and (coalesced := group[0].read_coalesced(group, options)):
            yield encoder.encode(*coalesced)
            return
        for fragment in group:
            batches = fragment.read_batches(options, batch_rows)
            yield from (encode_batch(batch, fragment) for batch in batches)

    def create_producer(group: list[Fragment]) -> tuple[Generator[EncodedBatch], int]:
        longest = max(batch_rows, *(f.get_max_batch_rows(options, batch_rows) for f in group))
        buffered_rows = min(sum(f.row_count for f in group), PREFETCH_COUNT * longest)
        return encode_group(group), buffered_rows * size.buffered_bytes

    splits: Iterable[Fragment] = fragments
    if prefetch_bytes:
        splits = (split for f in fragments for split in f.split_rows(options, batch_rows))
    has_lists = schema.sparse_columns or schema.list_lengths
    coalesces = len(fragments) >= MIN_COALESCED_FILES and not has_lists
    small_rows = SMALL_FILE_BYTES // size.decoding_bytes if coalesces else 0
    groups = _coalesce_fragments(splits, small_rows, batch_rows, column_count)
    with ExitStack() as stack:
        if options.cudf and size.stored_bytes and prefetch_bytes >= MIN_POOL_BYTES:
            stack.enter_context(use_memory_pool())
        if options.cudf and any(fragment.is_file for fragment in fragments):
            # cuDF reads this at its first file. The default of 4 I/O threads is a bottleneck.
            thread_count = str(min(max(device.thread_count, 4), 16))
            stack.enter_context(set_environment_default("KVIKIO_NTHREADS", thread_count))
        yield from prefetch_items(device, map(create_producer, groups), prefetch_bytes)


def _coalesce_fragments(
    fragments: Iterable[Fragment], small_rows: int, max_rows: int, column_count: int
) -> Iterator[list[Fragment]]:
    """Group consecutive compatible fragments under `small_rows`, up to `max_rows` in a group."""
    group: list[Fragment] = []
    row_count, group_key = 0, None
    for fragment in fragments:
        key = fragment.get_coalescing_key(small_rows)
        is_too_wide = len(group) * column_count >= MAX_COALESCED_COLUMNS
        if group and (key != group_key or is_too_wide or row_count + fragment.row_count > max_rows):
            yield group
            group, row_count = [], 0
        if (group_key := key) is None:
            yield [fragment]
        else:
            group.append(fragment)
            row_count += fragment.row_count
    if group:
        yield group


def prefetch_items[Item](
    device: Device, producers: Iterable[tuple[Generator[Item], int]], max_bytes: int
) -> Generator[Item]:
    """Chain `producers`, prefetching at most `max_bytes` on the threads of `device`.

    Each producer is a generator, with the size in bytes of PREFETCH_COUNT of its items.
    """
    thread_context, buffered_bytes = device.get_thread_context(), 0
    window = deque[tuple[Generator[Item], int, Future[list[Item]] | None]]()

    def fetch_items(producer: Generator[Item]) -> list[Item]:
        with thread_context():
            return list(itertools.islice(producer, PREFETCH_COUNT))

    def drain_first() -> Iterator[Item]:
        nonlocal buffered_bytes
        producer, nbytes, future = window[0]
        while future:
            items = deque(future.result())
            future = pool.submit(fetch_items, producer) if len(items) == PREFETCH_COUNT else None
            window[0] = producer, nbytes, future  # the finished future would keep its items alive
            while items:
                yield items.popleft()
        buffered_bytes -= window.popleft()[1]

    pool = ThreadPoolExecutor(device.thread_count, "tallyboost-reader")
    max_length = 2 * device.thread_count
    try:
        for producer, nbytes in producers:
            # The first producer counts twice: the consumer is using its previous items.
            while window and (buffered_bytes + 2 * nbytes > max_bytes or len(window) > max_length):
                yield from drain_first()
            if 2 * nbytes > max_bytes:
                yield from producer
                continue
            window.append((producer, nbytes, pool.submit(fetch_items, producer)))
            buffered_bytes += nbytes
        while window:
            yield from drain_first()
    finally:
        pool.shutdown(cancel_futures=True)
        for producer, *_ in window:
            producer.close()
