"""The per-row buffers that one fit adds to its binned datasets."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tallyboost.devices.primitives import Array
from tallyboost.engine.dataset.row_hash import reseed_row_hashes
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import Page, PageStore
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer, PageView
from tallyboost.engine.trees.dataset import BinnedDataset
from tallyboost.engine.trees.partitioner.base import add_leaf_values
from tallyboost.engine.trees.tree_codec import encode_tree
from tallyboost.model.tree import Tree

ENCODED_NODE_BYTES = 24  # per node of `encode_tree`'s result


class TrainingState:
    """One fit's overlays on the pages of `datasets`, the first of which is the training set.

    An overlay shares its page's buffers without a copy. This class adds the margins, and row hashes
    if `seed` is not the dataset's. `PagePipeline` adds the gradient pairs, the node ids and the
    column sample's row-major bins. A `store` supports one state at a time.
    """

    def __init__(
        self, streamer: PageStreamer, store: PageStore, datasets: Sequence[BinnedDataset], seed: int
    ) -> None:
        self._streamer, self._store, self._setup = streamer, store, datasets[0].setup
        self.base_margins = self._setup.ensemble.base_margins  # empty until they are estimated
        self.page_sets: list[PageSet] = []
        for dataset in datasets:
            pages = [store.open_overlay(page) for page in dataset.pages]
            for page in pages:
                shape = self._setup.ensemble.objective.output_count, page.row_count
                store.allocate_buffer(streamer.device, page, "margin", shape, np.float32)
            if seed != dataset.seed:
                self._reseed_hashes(pages, dataset.seed, seed)
            self.page_sets.append(PageSet(streamer, pages))

    def close(self) -> None:
        """Drop this fit's buffers, and keep the datasets. Closing the store drops both."""
        self.page_sets.clear()
        self._store.clear_overlays()

    def initialize_margins(self, pages: Sequence[Page], trees: Sequence[Tree]) -> None:
        """Reset the margins of `pages` to the base margins, then add `trees` as training did."""
        streamer, device, binning = self._streamer, self._streamer.device, self._setup.binning
        # The predictions of init_model include the base margins.
        base = np.array(self.base_margins or [0], "f4")[:, None] * (not self._setup.ensemble.trees)
        base, no_node_ids = device.xp.asarray(base), device.xp.empty(0, np.uint16)
        kernel = add_leaf_values.specialize(
            HAS_CATEGORICAL=bool(binning.is_categorical_split.any())
        )

        def reset_margins(view: PageView) -> None:
            view.arrays["margin"][...] = base + view.arrays.get("base_margin", 0)

        def add_trees(first_index: int, encoded: list[list[Array]], view: PageView) -> None:
            margins, bins = view.arrays["margin"], view.arrays["column_major_bins"]
            for index, tree in enumerate(encoded, first_index):
                output = margins[self._setup.ensemble.get_output_index(index)]
                device.run_kernel(kernel, len(output), *tree, bins, no_node_ids, output, cost=4)

        streamer.for_each_page(pages, BufferAccess(("base_margin",), ("margin",)), reset_margins)
        tree_bytes = ENCODED_NODE_BYTES * max((len(tree.left) for tree in trees), default=1) + 1024
        batch_size = max(self._store.budget.workspace_bytes // 2 // tree_bytes, 1)
        access = BufferAccess(("column_major_bins", "margin"), ("margin",))
        for start in range(0, len(trees), batch_size):
            batch = trees[start : start + batch_size]
            encoded = [list(map(device.xp.asarray, encode_tree(tree, binning))) for tree in batch]
            streamer.for_each_page(pages, access, functools.partial(add_trees, start, encoded))

    def _reseed_hashes(self, pages: Sequence[Page], old_seed: int, seed: int) -> None:
        device = self._streamer.device
        for page in pages:
            page.buffers["old_hashes"] = page.buffers.pop("row_hashes")
            self._store.allocate_buffer(device, page, "row_hashes", (page.row_count,), np.uint32)

        def reseed_page(view: PageView) -> None:
            arguments = view.arrays["old_hashes"], old_seed, seed, view.arrays["row_hashes"]
            device.run_kernel(reseed_row_hashes, view.page.row_count, *arguments)

        self._streamer.for_each_page(
            pages, BufferAccess(("old_hashes",), ("row_hashes",)), reseed_page
        )
