"""Implements `Model.predict`: selects a device and a code path, and caches the predictors."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.dtypes import get_library_name
from tallyboost.data.schema import FeatureSchema
from tallyboost.devices import Device, open_device
from tallyboost.devices.primitives import Array
from tallyboost.io.matrix_input import coerce_to_frame, is_matrix
from tallyboost.io.reader import BlockReader
from tallyboost.io.schema_inference import check_schema
from tallyboost.io.sharding import count_block_columns, create_single_shard
from tallyboost.io.source import DataSource, open_data_source
from tallyboost.model.base import FittedModel
from tallyboost.params.definitions import PARAM_SPECS
from tallyboost.predictor.inplace import InplacePredictor
from tallyboost.predictor.tree import create_predictor

GPU_LIBRARIES = ("cudf", "cupy")
PREDICT_PREFETCH_BYTES = 1 << 29


def read_blocks(device: Device, schema: FeatureSchema, source: DataSource) -> Iterable[Block]:
    """Read `source` under `schema` on `device`. An empty source yields one empty block."""
    check_schema(source, schema)
    reader = BlockReader(device, schema, prefetch_bytes=PREDICT_PREFETCH_BYTES)
    if not source.row_count:
        return [reader.allocate_block()]
    return reader.read_blocks(create_single_shard(source, count_block_columns(schema)))


@functools.cache
def _resolve_device_type(requested: str) -> str:
    with open_device(requested) as device:
        return device.device_type


@functools.cache
def _get_cached_device(device_type: str, pid: int, gpu: int, thread_count: int | None) -> Device:
    """Never entered, so it uses the caller's allocator. `pid` keys the cache after a fork."""
    return open_device(device_type, thread_count)


class PredictionDispatcher:
    """Predicts with `fitted`. It needs no lock: racing threads each build a complete predictor."""

    def __init__(self, fitted: FittedModel) -> None:
        self._fitted = fitted
        self._predictors: dict[tuple[str, int, int, int | None], InplacePredictor] = {}

    def __reduce__(self) -> tuple[type, tuple[FittedModel]]:
        return PredictionDispatcher, (self._fitted,)

    def predict(
        self,
        data: Any,
        output: str,
        device: str | None,
        storage_options: Mapping | None = None,
        n_jobs: int | None = None,
    ) -> Array:
        """Return `output` for `data`. The parameters are those of `Model.predict`."""
        library = get_library_name(data)
        if n_jobs is not None:
            n_jobs = max(PARAM_SPECS["n_jobs"].validate("n_jobs", n_jobs), 0) or None
        if library == "dask" and hasattr(data, "_meta") and data.ndim == 2:
            return self._predict_dask(data, output, device, n_jobs)
        requested = PARAM_SPECS["device"].validate("device", device) if device else "cpu"
        device_type = _resolve_device_type("cuda" if library in GPU_LIBRARIES else requested)
        inplace, result = self._get_predictor(device_type, n_jobs), None
        if self._fitted.schema.sparse_columns:
            pass  # list columns require a frame
        elif is_matrix(data):
            result = inplace.predict_matrix(data, output)
        elif isinstance(data, Mapping):
            result = inplace.predict_row(data, output)
        elif library == "pandas" and hasattr(data, "columns") and len(data) == 1:
            result = inplace.predict_frame(data, output)
        predictor, schema = inplace.predictor, self._fitted.input_schema
        if result is None:
            source = open_data_source(coerce_to_frame(data, schema), storage_options)
            with open_device(predictor.device.device_type, n_jobs) as reader_device:
                blocks = read_blocks(reader_device, schema, source)
                result = np.concatenate([predictor.predict(block, output) for block in blocks])
        return result if library in GPU_LIBRARIES else predictor.device.to_host(result)

    def _get_predictor(self, device_type: str, thread_count: int | None) -> InplacePredictor:
        gpu = (
            importlib.import_module("cupy").cuda.runtime.getDevice() if device_type == "cuda" else 0
        )
        key = device_type, os.getpid(), gpu, thread_count
        if key not in self._predictors:
            device = _get_cached_device(*key)
            inplace = InplacePredictor(create_predictor(self._fitted, device))
            device.synchronize()  # later calls may use other streams
            self._predictors[key] = inplace
        return self._predictors[key]

    def _predict_dask(
        self, data: Any, output: str, device: str | None, n_jobs: int | None
    ) -> Array:
        predictor = self._get_predictor("cpu", n_jobs).predictor
        empty_block = BlockReader(predictor.device, self._fitted.input_schema).allocate_block()
        meta = predictor.predict(empty_block, output)
        if get_library_name(data._meta) in GPU_LIBRARIES and meta.dtype != object:
            meta = importlib.import_module("cupy").asarray(meta)
        # As a single graph node, the model is sent to each worker and prepared there only once.
        delayed = importlib.import_module("dask").delayed(self, traverse=False)
        args = delayed, output, device, n_jobs
        if hasattr(data, "columns"):
            return data.map_partitions(_predict_partition, *args, meta=meta)
        rows, new_axes = data.rechunk({1: -1}), range(1, meta.ndim)
        chunks = rows.chunks[0], *((size,) for size in meta.shape[1:])
        options = {"drop_axis": 1, "new_axis": list(new_axes) or None, "chunks": chunks}
        return rows.map_blocks(_predict_partition, *args, meta=meta, dtype=meta.dtype, **options)


def _predict_partition(
    partition: Any,
    dispatcher: PredictionDispatcher,
    output: str,
    device: str | None,
    n_jobs: int | None,
) -> Array:
    return dispatcher.predict(partition, output, device, n_jobs=n_jobs)
