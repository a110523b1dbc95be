"""Computes a linear model's margins, with the same summation order in training and prediction."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tallyboost.data.block import Block
from tallyboost.devices import Device
from tallyboost.devices.math import bits_to_float
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_warp_items,
    warp_kernel,
    warp_reduce_sum,
)
from tallyboost.model.linear import LinearModel
from tallyboost.predictor.base import BasePredictor
from tallyboost.predictor.linear_rows import LinearRowEncoder

ROW_ARRAY_DTYPES = {
    "dense_values": "f4",
    "row_ends": "i8",
    "sparse_entries": "i4",
    "base_margin": "f4",
}
u = np.uint64  # an unsigned index skips Numba's wraparound check


def compute_dot_term(
    dense: Array, start: Scalar, weights: Array, output: Scalar, index: Scalar
) -> Scalar:
    """Return `dense[start + index] * weights[output, index]`."""
    return dense[u(start + index)] * weights[u(output), u(index)]


def compute_partial_dot(
    dense: Array, start: Scalar, width: int, weights: Array, output: Scalar
) -> Scalar:
    """Return this lane's part of the dot product of `weights[output]` and a row of `dense`.

    The row has `width` values from `start`. Four accumulators hide a CPU's addition latency.
    """
    a = b = c = d = np.float32(0)
    index = np.int64(get_lane_id())
    while index + 3 * WARP_SIZE < width:
        a += compute_dot_term(dense, start, weights, output, index)
        b += compute_dot_term(dense, start, weights, output, index + WARP_SIZE)
        c += compute_dot_term(dense, start, weights, output, index + 2 * WARP_SIZE)
        d += compute_dot_term(dense, start, weights, output, index + 3 * WARP_SIZE)
        index += 4 * WARP_SIZE
    while index < width:
        a += compute_dot_term(dense, start, weights, output, index)
        index += WARP_SIZE
    return (a + b) + (c + d)


def get_entry_range(ends: Array, row: Scalar) -> tuple[Scalar, Scalar]:
    """Return the range of the sparse entries of `row`, which is empty if `ends` is."""
    if not ends.size:
        return 0, 0
    return ends[u(row - 1)] if row else 0, ends[u(row)]


@warp_kernel
def write_linear_margins(
    span: WorkRange,
    dense: Array,
    ends: Array,
    entries: Array,
    offsets: Array,
    width: int,
    weights: Array,
    margins: Array,
) -> None:
    """Write float32 (outputs, rows) `margins` for float32 (outputs, weights) `weights`.

    `dense` is float32 (rows * `width`), `ends` int64 (rows), `entries` int32 (2 * entries) and
    `offsets` float32 (rows). The last three may be empty. See `linear_rows` for the layout.
    """
    for row in iter_warp_items(span):
        low, high = get_entry_range(ends, row)
        for output in range(len(weights)):
            total = compute_partial_dot(dense, np.int64(row) * width, width, weights, output)
            for index in range(low + get_lane_id(), high, WARP_SIZE):
                value = bits_to_float(entries[u(2 * index + 1)])
                total += value * weights[u(output), u(entries[u(2 * index)])]
            total = warp_reduce_sum(total) + weights[output, width]
            if get_lane_id() == 0:
                margins[output, row] = total + offsets[row] if offsets.size else total


def get_row_arrays(device: Device, arrays: Mapping[str, Array]) -> list[Array]:
    """Return the ROW_ARRAY_DTYPES buffers of `arrays`, with empty ones on `device` if absent."""
    return [
        arrays[n] if n in arrays else device.xp.empty(0, t) for n, t in ROW_ARRAY_DTYPES.items()
    ]


def compute_linear_margins(
    device: Device, arrays: Mapping[str, Array], width: int, weights: Array
) -> None:
    """Fill `arrays["margin"]` from the rows in `arrays`, of dense `width`, and `weights`."""
    rows, margins = get_row_arrays(device, arrays), arrays["margin"]
    cost = len(weights) * (width + 8)
    device.run_kernel(
        write_linear_margins, margins.shape[1], *rows, width, weights, margins, cost=cost
    )


class LinearPredictor(BasePredictor):
    """A linear model on a device."""

    def __init__(self, device: Device, model: LinearModel) -> None:
        super().__init__(device, model)
        features = model.encoded_features
        indices = np.arange(features.offsets[-1])
        self._encoder = LinearRowEncoder(device, model.read_schema, features, indices)
        self._width, self._weights = features.dense_count, device.xp.asarray(model.scoring_weights)

    def predict_margins(self, block: Block, folds: Array | None = None) -> Array:
        arrays = self._encoder.encode_block(block)
        arrays["margin"] = self.device.xp.empty((len(self._weights), block.row_count), np.float32)
        if (offsets := self.fitted.objective.get_margin_offsets(block.role_values)) is not None:
            arrays["base_margin"] = offsets
        compute_linear_margins(self.device, arrays, self._width, self._weights)
        return arrays["margin"]
