"""The memory that tree growth needs on a worker, planned before any page is allocated."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices import Device
from tallyboost.engine.store.budget import MemoryBudget
from tallyboost.engine.store.page_store import STATE_GROUP, RowCosts
from tallyboost.engine.trees.capacity import TreeCapacity, iter_capacities
from tallyboost.engine.trees.histogram.base import HistogramBuilder
from tallyboost.engine.trees.histogram.cpu import CpuHistogramBuilder
from tallyboost.engine.trees.node_table import get_node_dtype
from tallyboost.engine.trees.params import TreeParams
from tallyboost.exceptions import TallyboostError
from tallyboost.sketch.binning import BinMapper

POOL_FRACTION = 0.25  # of the budget, for histograms, if smaller batches are possible
MAX_POOL_FRACTION = 0.65
SAMPLE_CAPACITY_FACTOR = 1.12  # a sample's size varies, especially with gradient-based sampling


def get_builder_class(device: Device) -> type[HistogramBuilder]:
    """Return the histogram builder for `device`."""
    if device.device_type == "cpu":
        return CpuHistogramBuilder
    from tallyboost.engine.trees.histogram.cuda import CudaHistogramBuilder

    return CudaHistogramBuilder


@dataclass(frozen=True)
class MemoryPlan:
    capacity: TreeCapacity
    fixed_bytes: int  # for histograms and category encodings
    state_bytes: int  # per training row, in addition to what objectives read
    full_row_bytes: int  # per row of row-major bins, with all features
    sampled_row_bytes: int  # the same with one tree's column sample

    @staticmethod
    def from_budget(
        device: Device,
        communicator: Communicator,
        budget: MemoryBudget,
        params: TreeParams,
        binning: BinMapper,
        row_count: int,
        output_count: int,
    ) -> MemoryPlan:
        """Plan trees of `params` over `binning`, for `row_count` rows and `output_count` outputs.

        Collective call. Raises unless the histograms fit in every worker's `budget`.
        """
        feature_count, sampled_count = len(binning.bin_counts), int(params.tree_feature_count)
        layer_count = 1 + (params.min_child_samples > 1)
        bin_count = layer_count * compute_max_histogram_bins(binning, sampled_count)
        has_categorical = bool(binning.is_categorical_split.any())
        copy_count = 1 + (communicator.world_size > 1)  # histograms are copied to be exchanged
        max_bytes = min(communicator.all_gather(budget.device_bytes))
        # Out of core, each batch costs a pass over the pages, which outweighs a few resident ones.
        is_streamed = row_count * feature_count > communicator.world_size * max_bytes
        for capacity in iter_capacities(int(params.max_depth), int(params.max_leaves), row_count):
            nbytes = copy_count * capacity.estimate_bytes(bin_count, sampled_count, has_categorical)
            if nbytes <= (MAX_POOL_FRACTION if is_streamed else POOL_FRACTION) * max_bytes:
                break
        if nbytes > MAX_POOL_FRACTION * max_bytes:
            name, required = budget.parameter_name, _format_bytes(nbytes / MAX_POOL_FRACTION)
            raise TallyboostError(
                f"Histograms of {sampled_count} features need at least {_format_bytes(nbytes)} on "
                f"each worker, and so {required} of {name}, but it is {_format_bytes(max_bytes)}. "
                f"Increase {name}, or reduce max_depth, max_leaves, max_bin or colsample_bytree."
            )
        get_stride, itemsize = get_builder_class(device).get_row_stride, binning.dtype.itemsize
        node_id_bytes = get_node_dtype(capacity.node_count).itemsize
        return MemoryPlan(
            capacity,
            nbytes + sum(encoding.nbytes for encoding in binning.encodings),
            8 * output_count + node_id_bytes + 4 + 8 * (layer_count - 1),
            get_stride(feature_count) * itemsize,
            get_stride(sampled_count) * itemsize,
        )

    def compute_row_costs(self, scoring_costs: RowCosts, gathers_sample: bool) -> RowCosts:
        """Add a training row's buffers to `scoring_costs`; `gathers_sample` needs all features."""
        row_bytes = self.full_row_bytes if gathers_sample else self.sampled_row_bytes
        state_bytes = scoring_costs[STATE_GROUP] + self.state_bytes
        return {**scoring_costs, STATE_GROUP: state_bytes, "row_major_bins": row_bytes}

    def estimate_sample_bytes(self, row_count: int) -> int:
        """Return the device memory for a gathered sample of `row_count` rows."""
        sampled_bytes = self.sampled_row_bytes * (self.sampled_row_bytes < self.full_row_bytes)
        return row_count * (self.full_row_bytes + sampled_bytes + 24)


def _format_bytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.{1 if nbytes >= 1e6 else 3}f} MB"


def compute_max_histogram_bins(binning: BinMapper, feature_count: int) -> int:
    """Return the largest total bin count of any `feature_count` features of `binning`."""
    return int(np.sort(binning.bin_counts)[-feature_count:].sum())


def estimate_sample_capacity(row_count: int, fraction: float) -> int:
    """Return a probable upper bound on the size of a sample of `fraction` of `row_count` rows."""
    expected = row_count * fraction
    return math.ceil(expected * SAMPLE_CAPACITY_FACTOR + 6 * math.sqrt(expected))
