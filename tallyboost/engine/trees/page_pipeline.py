"""Passes a worker's pages through each step of tree growth, transferring as few bytes as possible.

Of a non-resident page, a step loads the columns of the new splits and, from host memory, only the
rows of the nodes being built. A row sample that fits on the device is gathered once per tree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tallyboost.devices.primitives import Array
from tallyboost.engine.store.page_store import (
    DEVICE_TIER,
    TRANSFER_SLOT_COUNT,
    Buffers,
    Page,
    PageStore,
)
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer, PageView
from tallyboost.engine.trees.feature_bundling import (
    BundleHistogramPool,
    FeatureBundle,
    encode_bundles,
    find_feature_bundles,
)
from tallyboost.engine.trees.histogram.base import HistogramBuilder
from tallyboost.engine.trees.memory_plan import get_builder_class
from tallyboost.engine.trees.node_table import (
    NODE_COUNT,
    get_left_child,
    get_node_dtype,
    get_split_feature,
)
from tallyboost.engine.trees.partitioner.base import (
    TRANSPOSE_TILE_ROWS,
    add_leaf_values,
    gather_smaller_sibling_rows,
    transpose_bins,
)
from tallyboost.engine.trees.split_evaluator import SplitEvaluator
from tallyboost.sketch.binning import BinMapper

MIN_GATHER_ROW_BYTES = 64  # shorter rows cross PCIe faster as an entire page
MAX_PRECLEAR_BYTES = 48 << 20
GROWTH_ACCESS = BufferAccess(("column_major_bins", "row_major_bins", "gradient_pairs"))


class PagePipeline:
    """Adds the buffers for tree growth to the training `pages`, and runs its per-page kernels.

    `sample_capacity` is 0 unless row samples are gathered. With `is_distributed`, histograms are
    summed over workers. With `fits_one_batch`, no tree uses a histogram slot twice.
    """

    def __init__(
        self,
        streamer: PageStreamer,
        store: PageStore,
        evaluator: SplitEvaluator,
        binning: BinMapper,
        pages: Sequence[Page],
        output_count: int,
        sample_capacity: int,
        is_distributed: bool,
        fits_one_batch: bool,
    ) -> None:
        self._device = device = streamer.device
        self._streamer, self._evaluator, self._table = streamer, evaluator, evaluator.node_table
        self._pages, self._bin_dtype, self._gathers_sample = (
            pages,
            binning.dtype,
            sample_capacity > 0,
        )
        self._all_features = device.xp.arange(len(binning.bin_counts))
        self.has_feature_sampling = evaluator.feature_count < len(self._all_features)
        self._get_stride = get_builder_class(device).get_row_stride
        self._transpose_kernel = transpose_bins.specialize(HAS_WIDE_BINS=binning.dtype != np.uint8)
        self._has_categorical = evaluator.kernel_flags["HAS_CATEGORICAL"]
        self._leaf_kernel = add_leaf_values.specialize(HAS_CATEGORICAL=self._has_categorical)
        self._node_dtype = get_node_dtype(len(self._table.packed_splits))
        self._ranges_shape = device.row_range_count, len(evaluator.pool), 2
        bundles = self._find_bundles(binning, store.budget.workspace_bytes // 4)
        width = len(self._all_features) if self._gathers_sample else evaluator.feature_count
        stride = self._get_stride(len(bundles) if bundles else width)
        for page in pages:
            allocate = functools.partial(store.allocate_buffer, device, page)
            allocate("gradient_pairs", (output_count, page.row_count), np.int64)
            allocate("row_node_ids", (page.row_count,), self._node_dtype)
            allocate("node_ranges", self._ranges_shape, np.int64)
            allocate("row_major_bins", (page.row_count, stride), self._bin_dtype)
        self._bundle_pool = None
        if bundles:
            self._bundle_pool = BundleHistogramPool(
                device, bundles, binning.bin_counts, self._table, len(evaluator.offsets)
            )
            self._transpose_bundles(bundles, store.budget.workspace_bytes // 2)
        elif self._gathers_sample or not self.has_feature_sampling:
            self._transpose_pages(self._all_features, {})
        is_streamed = any(map(GROWTH_ACCESS.get_nonresident_buffers, pages))
        self.is_resident = not (self._gathers_sample or is_streamed)
        # A histogram that only one thread or block adds to need not be cleared. With a new column
        # sample per tree, though, unused entries would be summed over workers and overflow.
        is_single_page = self._gathers_sample or len(pages) == 1
        self._has_single_writer = is_single_page and not (
            is_distributed and self.has_feature_sampling
        )
        self._histograms = self._bundle_pool or evaluator
        # On a GPU, skips_clear a small pool once costs less than a launch for each level.
        is_small = self._histograms.pool.nbytes < MAX_PRECLEAR_BYTES
        self._is_precleared = fits_one_batch and device.is_simt and is_small
        self._empty_node_ids = device.xp.empty(0, self._node_dtype)
        self._empty_floats = device.xp.empty(0, np.float32)
        # The bytes that kernels gathered from host memory, and from device memory.
        self._gathered_bytes = device.xp.zeros((2, device.accumulator_count, 1), np.int64)
        self._is_split_applied = np.zeros(len(self._table.packed_splits), bool)  # each node's split
        self._sample_storage: Buffers = {}
        self._sample: Buffers = {}
        if self._gathers_sample:
            self._allocate_sample(sample_capacity)
        else:
            max_rows = max(page.row_count for page in pages)
            transfer_slot_count = 1 if self.is_resident else TRANSFER_SLOT_COUNT
            self._builders = [self._create_builder(max_rows) for _ in range(transfer_slot_count)]

    @property
    def bytes_gathered(self) -> int:
        """The bytes that kernels have read from host memory."""
        return int(self._gathered_bytes[0].sum())

    def begin_tree(self, output: int) -> None:
        """Prepare the row-major bins of the row and column samples of the tree for `output`."""
        self._is_split_applied[:] = False
        if self._is_precleared:
            self._histograms.pool.fill(0)
        if self._gathers_sample:
            self._gather_sample(output)
        elif self.has_feature_sampling:
            features = self._evaluator.feature_indices
            indices = (
                {}
                if self.is_resident
                else {"column_major_bins": self._device.to_host(features).tolist()}
            )
            self._transpose_pages(features, indices)

    def build_histograms(
        self, pair_count: int, is_root: bool, output: int, has_unsampled: bool
    ) -> None:
        """Build a histogram of `output`'s gradients for each of up to `pair_count` sibling pairs.

        Unless `is_root`, rows are partitioned first. With `has_unsampled`, some rows are excluded.
        """
        skips_clear = self._has_single_writer, self._is_precleared
        if not any(skips_clear):
            self._builders[0].clear_histograms(pair_count)
        if self._gathers_sample:
            self._builders[0].select_rows(self._sample, is_root, False)
            self._builders[0].build_histograms(
                self._sample, pair_count, is_root, False, *skips_clear
            )
            return
        is_narrow = self._get_stride(self._evaluator.feature_count) < MIN_GATHER_ROW_BYTES
        loads_all_rows = is_narrow or (is_root and not has_unsampled)
        reads = (
            ["row_node_ids"] * has_unsampled
            if is_root
            else ["row_node_ids", "node_ranges", "column_major_bins"]
        )
        split_features = [] if is_root else self._find_new_split_features(self._pages)
        access = BufferAccess(
            reads=("gradient_pairs", *reads, *["row_major_bins"] * loads_all_rows),
            writes=("node_ranges",) if is_root else ("row_node_ids", "node_ranges"),
            indices={"gradient_pairs": [output], "column_major_bins": split_features},
            deferred=() if loads_all_rows else ("row_major_bins",),
        )

        def build_page(view: PageView) -> None:
            builder = self._builders[view.slot_index]
            rows = view.arrays | {"gradient_pairs": view.arrays["gradient_pairs"][output]}
            builder.select_rows(rows, is_root, has_unsampled)
            if view.host_mapped:
                self._gather_rows(
                    view,
                    view.host_mapped["row_major_bins"],
                    rows["row_major_bins"],
                    self._empty_node_ids,
                )
            builder.build_histograms(rows, pair_count, is_root, has_unsampled, *skips_clear)

        self._streamer.for_each_page(self._pages, access, build_page)
        if self._bundle_pool:
            evaluator = self._evaluator
            self._bundle_pool.unbundle_histograms(pair_count, evaluator.pool, evaluator.offsets)

    def update_margins(
        self, output: int, validation_pages: Sequence[Page], has_unsampled: bool
    ) -> None:
        """Add the leaf values to `output`'s margins in the training and `validation_pages`.

        With `has_unsampled`, the node ids are incomplete, so all splits are needed.
        """
        self._traverse_tree(
            self._pages, output, has_unsampled, ("row_node_ids", "margin"), ("margin",)
        )
        self._traverse_tree(validation_pages, output, True, ("margin",), ("margin",))

    def prepare_residuals(
        self, output: int, has_unsampled: bool
    ) -> Callable[[], Iterator[tuple[Array, Array, Array]]]:
        """Move all rows to their leaves; `has_unsampled` is as in `update_margins`.

        The returned function yields each page's residuals for `output`, weights and leaf ids.
        """
        self._traverse_tree(
            self._pages, output, has_unsampled, ("row_node_ids",), ("row_node_ids",)
        )
        access = BufferAccess(
            ("label", "weight", "margin", "row_node_ids"), indices={"margin": [output]}
        )

        def iter_residuals() -> Iterator[tuple[Array, Array, Array]]:
            for view in self._streamer.iter_pages(self._pages, access):
                arrays = view.arrays
                weights = arrays.get("weight", self._empty_floats)
                yield arrays["label"] - arrays["margin"][output], weights, arrays["row_node_ids"]

        return iter_residuals

    def _find_bundles(self, binning: BinMapper, max_bytes: int) -> list[FeatureBundle] | None:
        """A single resident page leaves `max_bytes` of the workspace for bundles' histograms."""
        page, is_sampled = self._pages[0], self._gathers_sample or self.has_feature_sampling
        is_resident = len(self._pages) == 1 and {*page.tiers.values()} == {DEVICE_TIER}
        if is_sampled or not is_resident or binning.dtype != np.uint8:
            return None
        max_bins = int(binning.bin_counts.sum()) * max_bytes // self._evaluator.pool.nbytes
        return find_feature_bundles(
            self._device, page.buffers["column_major_bins"], binning.bin_counts, max_bins
        )

    def _traverse_tree(
        self,
        pages: Sequence[Page],
        output: int,
        from_root: bool,
        reads: tuple[str, ...],
        writes: tuple[str, ...],
    ) -> None:
        if from_root or self._gathers_sample:
            self._is_split_applied[:] = False
        indices = {"margin": [output], "column_major_bins": self._find_new_split_features(pages)}
        access, table = BufferAccess(("column_major_bins", *reads), writes, indices), self._table

        def traverse_page(view: PageView) -> None:
            arrays = view.arrays
            node_ids = arrays["row_node_ids"] if "row_node_ids" in reads else self._empty_node_ids
            margins = arrays["margin"][output] if "margin" in reads else self._empty_floats
            arguments = (
                table.packed_splits,
                table.bitsets,
                arrays["column_major_bins"],
                node_ids,
                margins,
            )
            self._device.run_kernel(self._leaf_kernel, view.page.row_count, *arguments, cost=4)

        self._streamer.for_each_page(pages, access, traverse_page)

    def _find_new_split_features(self, pages: Sequence[Page]) -> list[int]:
        """Return the features of the splits not yet applied to the rows, and mark them applied."""
        if not any(map(BufferAccess(("column_major_bins",)).get_nonresident_buffers, pages)):
            return []
        node_count = self._table.read_counter(NODE_COUNT)
        splits = self._device.to_host(self._table.packed_splits[:node_count])
        nodes = np.flatnonzero(
            (get_left_child(splits) > 0) & ~self._is_split_applied[: len(splits)]
        )
        self._is_split_applied[nodes] = True
        return np.unique(get_split_feature(splits[nodes])).tolist()

    def _transpose_pages(self, features: Array, indices: Mapping[str, Sequence[int]]) -> None:
        def transpose_page(view: PageView) -> None:
            self._transpose_bins(
                view.arrays["column_major_bins"], features, view.arrays["row_major_bins"]
            )

        access = BufferAccess(("column_major_bins",), ("row_major_bins",), indices)
        self._streamer.for_each_page(self._pages, access, transpose_page)

    def _transpose_bundles(self, bundles: list[FeatureBundle], max_bytes: int) -> None:
        source, target = (
            self._pages[0].buffers[name] for name in ("column_major_bins", "row_major_bins")
        )
        for start in range(0, len(target), step := max_bytes // len(bundles) + 1):
            bins = encode_bundles(self._device, bundles, source[:, start : start + step])
            self._transpose_bins(
                bins, self._all_features[: len(bins)], target[start : start + step]
            )

    def _transpose_bins(self, source: Array, features: Array, target: Array) -> None:
        tile_count = -(-len(target) // TRANSPOSE_TILE_ROWS)
        cost = TRANSPOSE_TILE_ROWS * len(features) // 4
        arguments = source, features, target.view(np.uint64)
        self._device.run_kernel(self._transpose_kernel, tile_count, *arguments, cost=cost)

    def _gather_rows(self, view: PageView, source: Array, target: Array, indices: Array) -> None:
        is_host_mapped = source is view.host_mapped.get("row_major_bins")
        byte_counts = self._gathered_bytes[0 if is_host_mapped else 1]
        selection = view.arrays["row_node_ids"], self._table.pair_indices, indices
        arguments = *selection, source.view(np.uint64), target.view(np.uint64), byte_counts
        cost = source.shape[1] // 16 + 1
        self._device.run_kernel(gather_smaller_sibling_rows, len(source), *arguments, cost=cost)

    def _create_builder(self, max_rows: int) -> HistogramBuilder:
        histograms = self._table, self._histograms.pool, self._histograms.offsets
        return get_builder_class(self._device)(
            self._device, *histograms, self._has_categorical, max_rows, self._bin_dtype
        )

    def _allocate_sample(self, capacity: int) -> None:
        xp, dtype = self._device.xp, self._bin_dtype
        self._sample_storage, self._sample, self._builders = {}, {}, []  # free the old ones first
        sampled_stride = self._get_stride(self._evaluator.feature_count)
        self._sample_storage = {
            "all_bins": xp.empty((capacity, self._get_stride(len(self._all_features))), dtype),
            "sampled_bins": xp.empty((capacity * self.has_feature_sampling, sampled_stride), dtype),
            "gradient_pairs": xp.empty(capacity, np.int64),
            "row_node_ids": xp.empty(capacity, self._node_dtype),
            "node_ranges": xp.empty(self._ranges_shape, np.int64),
        }
        self._builders = [self._create_builder(capacity)]

    def _gather_sample(self, output: int) -> None:
        """Copy the sampled rows, which are at node 0, into one page on the device."""
        xp, first_rows, row_count = self._device.xp, {}, 0
        for view in self._streamer.iter_pages(self._pages, BufferAccess(("row_node_ids",))):
            first_rows[view.page] = row_count
            row_count += int(xp.count_nonzero(view.arrays["row_node_ids"] == 0))
        if row_count > len(self._sample_storage["gradient_pairs"]):
            self._allocate_sample(row_count)
        storage = self._sample_storage

        def gather_page(view: PageView) -> None:
            start, gradients = first_rows[view.page], view.arrays["gradient_pairs"][output]
            indices = xp.cumsum(view.arrays["row_node_ids"] == 0, dtype=np.int64) + (start - 1)
            bins = view.host_mapped.get("row_major_bins", view.arrays["row_major_bins"])
            self._gather_rows(view, bins, storage["all_bins"], indices)
            self._gather_rows(view, gradients[:, None], storage["gradient_pairs"][:, None], indices)

        access = BufferAccess(
            ("row_node_ids", "gradient_pairs"),
            (),
            {"gradient_pairs": [output]},
            deferred=("row_major_bins",),
        )
        self._streamer.for_each_page(self._pages, access, gather_page)
        all_bins = sampled_bins = storage["all_bins"][:row_count]
        if self.has_feature_sampling:
            sampled_bins = storage["sampled_bins"][:row_count]
            self._transpose_bins(all_bins.T, self._evaluator.feature_indices, sampled_bins)
        storage["row_node_ids"].fill(0)
        self._sample = {
            "column_major_bins": all_bins.T,
            "row_major_bins": sampled_bins,
            "node_ranges": storage["node_ranges"],
        }
        self._sample |= {
            name: storage[name][:row_count] for name in ("gradient_pairs", "row_node_ids")
        }
