"""The worker functions that evaluate a fitted model and write its predictions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.collective.communicator import Communicator
from tallyboost.data.block import Block
from tallyboost.data.column_batch import ColumnBatch
from tallyboost.data.dtypes import decode_column
from tallyboost.devices import Device
from tallyboost.engine.dataset.loader import ColumnPass, ShardLoader
from tallyboost.engine.dataset.pages import PageBuilder, build_role_buffers
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import Buffers, open_page_store
from tallyboost.engine.store.streaming import PageStreamer
from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import wrap_storage_errors
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.output import WRITE_ERROR_MESSAGE
from tallyboost.io.reader import BlockReader
from tallyboost.io.row_size import estimate_row_size, measure_columns, measure_schema_columns
from tallyboost.io.sharding import Shard
from tallyboost.io.staging import StagingDirectory
from tallyboost.metrics.evaluator import MetricEvaluator
from tallyboost.metrics.registry import Metric
from tallyboost.model.base import FittedModel
from tallyboost.objectives.rows import DatasetTotals
from tallyboost.params.definitions import Params
from tallyboost.predictor.tree import create_predictor

PREDICTION_COLUMN = "prediction"


def evaluate_shards(
    params: Params,
    fitted: FittedModel,
    metrics: Sequence[Metric],
    device: Device,
    communicator: Communicator,
    shards: list[Shard],
) -> dict[str, float]:
    """Return `fitted`'s `metrics` over all workers' `shards`, within the budgets of `params`."""
    store = open_page_store(device, communicator.transport, params)
    schema = fitted.read_schema.scoring_schema
    loader = ShardLoader(device, communicator, store, schema, shards[0])
    predictor = create_predictor(fitted, device)

    def encode_block(block: Block) -> Buffers:
        buffers = build_role_buffers(device, block, fitted)
        return {**buffers, "margin": predictor.predict_margins(block)}

    builder = PageBuilder(loader, fitted, [ColumnPass(schema, encode_block)])
    store.plan_memory([(shards[0].row_count, builder.row_costs)], 0)
    pages, _ = builder.build_pages(builder.row_costs, metrics)
    with PageStreamer(device, communicator.transport.check_aborted) as streamer:
        rows = PageSet(streamer, pages)
        totals = DatasetTotals.from_pages(device, communicator, rows, "the data")
        evaluator = MetricEvaluator(device, communicator, rows, totals, fitted.objective, metrics)
        return evaluator.evaluate_async()()


def write_predictions(
    params: Params,
    fitted: FittedModel,
    output: str,
    keep: pa.Schema,
    staging: StagingDirectory,
    device: Device,
    communicator: Communicator,
    shards: list[Shard],
) -> dict[int, str]:
    """Write the `keep` columns and `fitted`'s `output` to `staging`, in one file for each block.

    Returns the paths by block index.
    """
    schema, predictor, shard = fitted.input_schema, create_predictor(fitted, device), shards[0]
    budget = open_page_store(device, communicator.transport, params).budget
    empty_block = BlockReader(device, schema).allocate_block()
    sizes = measure_schema_columns(shard.fragments, schema)
    variable_width = [column.name for column in keep if not pa.types.is_primitive(column.type)]
    kept_sizes = measure_columns(shard.fragments, variable_width)
    output_bytes = sum(kept_sizes[n].decoded_bytes if n in kept_sizes else 8 for n in keep.names)
    margins, result = predictor.predict_margins(empty_block), predictor.predict(empty_block, output)
    output_bytes += max(
        margins.itemsize * len(margins), result.itemsize * math.prod(result.shape[1:])
    )
    batch_size = budget.compute_batch_size(estimate_row_size(schema, sizes, output_bytes))
    batch_size = min(batch_size, shard.max_block_rows)
    kept_tables = (
        _select_kept_columns(batch, keep, fragment.name)
        for fragment in shard.fragments
        for batch in fragment.read_batches(ScanOptions(keep.names), batch_size)
    )
    kept, paths, filesystem = keep.empty_table(), {}, staging.filesystem
    host_bytes = budget.host_workspace_bytes
    reader = BlockReader(
        device, schema, budget.workspace_bytes, host_bytes=host_bytes, column_sizes=sizes
    )
    with closing(reader.read_blocks(shard, batch_size)) as blocks:
        for index, batches in itertools.groupby(blocks, lambda block: block.index):
            with (
                wrap_storage_errors(WRITE_ERROR_MESSAGE, filesystem.storage_options),
                ExitStack() as stack,
            ):
                paths[index], writer = stack.enter_context(staging.create_file(index)), None
                for block in batches:
                    communicator.transport.check_aborted()
                    while keep.names and len(kept) < block.row_count:
                        kept = pa.concat_tables([kept, next(kept_tables)])
                    columns = dict(zip(keep.names, kept[: block.row_count].columns, strict=True))
                    kept = kept.slice(min(block.row_count, len(kept)))
                    predictions = device.to_host(predictor.predict(block, output))
                    table = pa.table(columns | {PREDICTION_COLUMN: _to_arrow_column(predictions)})
                    writer = writer or stack.enter_context(
                        pq.ParquetWriter(paths[index], table.schema, filesystem=filesystem)
                    )
                    writer.write_table(table)
                    if batch_size < shard.max_block_rows:  # Arrow would cache several batches
                        pa.default_memory_pool().release_unused()
    return paths


def _to_arrow_column(values: np.ndarray) -> pa.Array:
    column = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        if not size:
            raise TallyboostError("Cannot write output='leaf': the model has no trees.")
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _select_kept_columns(batch: ColumnBatch, keep: pa.Schema, source: str) -> pa.Table:
    try:
        return pa.table({name: decode_column(batch[name]) for name in keep.names}).cast(keep)
    except pa.ArrowException as error:
        raise TallyboostError(f"Cannot keep the columns of {source} as {keep}: {error}") from error
