"""The tree growth loop, for both devices, any number of workers and pages in any tier."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.collective.quantiles import PageIterableFactory
from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Kernel
from tallyboost.engine.events import Event, emit
from tallyboost.engine.store.page_store import Page
from tallyboost.engine.trees.apply_split import apply_splits, initialize_root
from tallyboost.engine.trees.capacity import TreeCapacity
from tallyboost.engine.trees.column_sampling import sample_features
from tallyboost.engine.trees.gradient_quantizer import GradientQuantizer
from tallyboost.engine.trees.grow_policy import (
    prune_tree,
    rank_splits,
    schedule_best_first_batch,
    schedule_next_batch,
)
from tallyboost.engine.trees.node_table import NODE_COUNT, PAIR_COUNT, TREE_NUMBER
from tallyboost.engine.trees.page_pipeline import GROWTH_ACCESS, PagePipeline
from tallyboost.engine.trees.split_evaluator import SplitEvaluator
from tallyboost.engine.trees.tree_codec import fetch_tree
from tallyboost.engine.trees.voting import VotingEvaluator
from tallyboost.model.tree import Tree
from tallyboost.sketch.binning import BinMapper


class TreeGrower:
    """Grows `output_count` trees per round, and adds them to the margins of the training pages and
    `validation_pages`. `refit_leaves`, unless None, recomputes leaf values from the residuals."""

    def __init__(
        self,
        device: Device,
        communicator: Communicator,
        bin_mapper: BinMapper,
        capacity: TreeCapacity,
        stages: tuple[GradientQuantizer, PagePipeline, SplitEvaluator, VotingEvaluator],
        validation_pages: Sequence[Page],
        output_count: int,
        refit_leaves: Callable[[PageIterableFactory], None] | None,
    ) -> None:
        self._device, self._communicator, self._bin_mapper = device, communicator, bin_mapper
        self.quantizer, self.pipeline, self.evaluator, self.voting_evaluator = stages
        self._table, self._capacity = self.evaluator.node_table, capacity
        self._validation_pages, self._output_count = validation_pages, output_count
        self._refit_leaves, self._run_graph = refit_leaves, device.create_graph_runner()
        max_leaves = int(self.evaluator.params.max_leaves)
        self._max_splits = max_leaves - 1 if capacity.speculation_limit else 0  # if best-first
        self._nodes_by_rank = device.xp.full(max(self._max_splits - 1, 0), -1, np.int64)
        is_streamed = any(map(GROWTH_ACCESS.get_nonresident_buffers, validation_pages))
        self._is_resident = self.pipeline.is_resident and not is_streamed
        # A single GPU can grow an entire tree as one graph, with no host synchronization.
        is_single_gpu = device.is_async and communicator.world_size == 1
        is_static = self._is_resident and capacity.fits_one_batch and not refit_leaves
        self._is_capturable = is_single_gpu and is_static and self.quantizer.is_capturable

    def set_tree_count(self, tree_count: int) -> None:
        """Continue after `tree_count` existing trees. The count seeds sampling and rounding."""
        self._table.quantization[TREE_NUMBER] = tree_count

    def grow_trees(self, round_number: int, voting: str) -> list[Callable[[], Tree]]:
        """Start round `round_number`, with `voting` "off", "exact" or "approximate".

        Returns, for each output, a function that waits for its tree.
        """
        self.quantizer.round_index.fill(round_number)
        table, trees = self._table, []
        for output in range(self._output_count):
            if self._is_capturable and voting == "off":
                self._run_graph(
                    output, partial(self._grow_tree, output, voting, self._get_max_pairs)
                )
                node_count = None
            else:
                self._grow_tree(output, voting, lambda step: table.read_counter(PAIR_COUNT))
                node_count = table.read_counter(NODE_COUNT)
            trees.append(fetch_tree(self._device, table, self._bin_mapper, node_count))
        return trees

    def _grow_tree(self, output: int, voting: str, get_pair_count: Callable[[int], int]) -> None:
        evaluator, has_unsampled_rows = self.evaluator, self.quantizer.has_unsampled_rows
        if output == 0:
            self.quantizer.begin_round()
        self.quantizer.begin_tree(output)
        self._run_on_pages(("begin", output), self._begin_tree, output)
        pair_count, step = 1, 0
        while pair_count:
            self._communicator.transport.check_aborted()
            # Launch sizes are powers of two, so that a few graphs cover all batches.
            size = min(1 << (pair_count - 1).bit_length(), len(self._table.batch))
            batch = size, step == 0, output, has_unsampled_rows
            self._run_on_pages(("build", *batch), self.pipeline.build_histograms, *batch)
            size = size if self._device.is_simt else pair_count  # padding unbalances CPU threads
            if voting == "off":
                evaluator.reduce_histograms(pair_count)
                self._run_graph(
                    ("search", size), partial(evaluator.evaluate_assigned_features, size)
                )
                evaluator.allreduce_best_splits(pair_count)
            else:
                self.voting_evaluator.evaluate_splits(pair_count, is_exact=voting == "exact")
            self._run_graph(("split", size), partial(self._apply_splits, size))
            step += 1
            pair_count = get_pair_count(step)
        if self._max_splits:
            self._run_graph("prune", self._prune_tree)
        if self._refit_leaves:
            self._refit_leaves(self.pipeline.prepare_residuals(output, has_unsampled_rows))
        arguments = output, self._validation_pages, has_unsampled_rows
        self._run_on_pages(("margins", output), self.pipeline.update_margins, *arguments)

    def _run_on_pages(self, key: Hashable, function: Callable[..., None], *args: object) -> None:
        """Call `function`, as a graph if pages are resident, since a graph has fixed addresses."""
        if self._is_resident:
            self._run_graph(key, partial(function, *args))
        else:
            function(*args)
        emit(Event.PAGES_PROCESSED)

    def _get_max_pairs(self, depth: int) -> int:
        is_complete = depth >= self.evaluator.params.max_depth
        return 0 if is_complete else min(1 << depth >> 1, len(self._table.batch))

    def _begin_tree(self, output: int) -> None:
        run, table, evaluator = self._device.run_kernel, self._table, self.evaluator
        params, quantization = evaluator.context.params, table.quantization
        run(initialize_root, len(table.free_slots), table.queue, params, quantization, cost=0)
        if self.pipeline.has_feature_sampling:
            features, offsets = evaluator.feature_indices, evaluator.offsets
            run(sample_features, 1, evaluator.bin_counts, params, quantization, features, offsets)
        self.pipeline.begin_tree(output)

    def _apply_splits(self, pair_count: int) -> None:
        run, table, evaluator = self._device.run_kernel, self._table, self.evaluator
        args = evaluator.context, table.counters, table.bitsets, evaluator.best_scores
        run(evaluator.specialize_kernel(apply_splits), 2 * pair_count, *args, cost=0)
        if self._max_splits:
            self._run_on_nodes(rank_splits, False)
            limit = self._capacity.speculation_limit
            run(schedule_best_first_batch, 1, table.queue, self._nodes_by_rank, limit)
        else:
            run(schedule_next_batch, 1, table.queue)

    def _prune_tree(self) -> None:
        self._run_on_nodes(rank_splits, True)
        self._run_on_nodes(prune_tree)

    def _run_on_nodes(self, kernel: Kernel, *args: bool) -> None:
        run, nodes, counters = self._device.run_kernel, self._table.nodes, self._table.counters
        run(kernel, nodes.shape[1], nodes, counters, self._max_splits, *args, cost=0)
