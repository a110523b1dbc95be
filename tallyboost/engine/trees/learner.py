"""A worker's part in training trees: sketch, bin, then grow and score one round at a time."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.engine import events
from tallyboost.engine.dataset.loader import ShardLoader
from tallyboost.engine.dataset.row_hash import compute_dataset_digest
from tallyboost.engine.events import Event
from tallyboost.engine.learner import Learner
from tallyboost.engine.messages import DataLoaded, RoundResult
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import DEVICE_TIER, Page, PageStore, RowCosts
from tallyboost.engine.trees.dataset import BinnedDataset, BinnedPageBuilder, build_tree_setup
from tallyboost.engine.trees.gradient_quantizer import GradientQuantizer
from tallyboost.engine.trees.grower import TreeGrower
from tallyboost.engine.trees.leaf_refit import refit_leaves
from tallyboost.engine.trees.memory_plan import MemoryPlan, estimate_sample_capacity
from tallyboost.engine.trees.node_table import NodeTable
from tallyboost.engine.trees.page_pipeline import PagePipeline
from tallyboost.engine.trees.params import MONOTONE_SIGN, TreeParams, build_feature_constraints
from tallyboost.engine.trees.position_bias import PositionBias
from tallyboost.engine.trees.progress import BaseMargins, TreeProgress, TreeSetup, TreeUpdate
from tallyboost.engine.trees.split_evaluator import SplitEvaluator
from tallyboost.engine.trees.training_metrics import TrainingCurveRecorder
from tallyboost.engine.trees.training_state import TrainingState
from tallyboost.engine.trees.voting import VotingEvaluator, VotingStrategy
from tallyboost.io.sharding import Shard
from tallyboost.metrics.registry import resolve_metrics
from tallyboost.objectives.base import Objective
from tallyboost.objectives.custom import CustomObjective
from tallyboost.objectives.rows import DatasetTotals
from tallyboost.params.definitions import Params
from tallyboost.sketch.binning import BinMapper

MAX_SAMPLE_MEMORY_FRACTION = 0.8  # of the device memory for pages, for a gathered row sample


def create_grower(
    communicator: Communicator,
    store: PageStore,
    params: Params,
    objective: Objective,
    binning: BinMapper,
    plan: MemoryPlan,
    rows: PageSet,
    totals: DatasetTotals,
    total_row_count: int,
    validation_pages: Sequence[Page],
    sample_capacity: int = 0,
    position_bias: np.ndarray | None = None,
) -> TreeGrower:
    """Assemble a grower that fits `objective` on `rows` and updates `validation_pages`' margins.

    `totals` and `total_row_count` cover all workers' rows. `sample_capacity` is 0 unless row
    samples are gathered on the device, and `position_bias` has the values to resume from.
    """
    device, capacity, output_count = communicator.device, plan.capacity, objective.output_count
    tree_params = TreeParams.from_params(params, len(binning.bin_counts), objective.max_leaf_value)
    constraints = build_feature_constraints(params, binning)
    table = NodeTable(device, capacity.node_count, capacity.pair_count, capacity.slot_count)
    evaluator = SplitEvaluator(device, communicator, table, binning, tree_params, constraints)
    options = output_count, sample_capacity, communicator.world_size > 1, capacity.fits_one_batch
    pipeline = PagePipeline(rows.streamer, store, evaluator, binning, rows.pages, *options)
    bias = PositionBias(device, communicator, position_bias) if params.position else None
    scale = objective.compute_gradient_scale(device, communicator, rows, totals)
    quantizer = GradientQuantizer(
        device, communicator, params, objective, scale, rows, total_row_count, table, bias
    )
    refit = None
    if (alpha := objective.leaf_quantile) is not None:
        arguments = alpha, totals.weight, tree_params, constraints[:, MONOTONE_SIGN]
        refit = functools.partial(refit_leaves, device, communicator, table, *arguments)
    voter = VotingEvaluator(device, communicator, evaluator, params.top_k)
    stages = quantizer, pipeline, evaluator, voter
    return TreeGrower(
        device, communicator, binning, capacity, stages, validation_pages, output_count, refit
    )


class TreeLearner(Learner[TreeProgress]):
    """Its setup messages are `TreeSetup` and `BaseMargins`, and a round's update is a `TreeUpdate`.

    A new attempt loads only the rows that no worker stores, and resumes from the trees that the
    client received.
    """

    progress_class = TreeProgress

    def initialize(self, shards: list[Shard]) -> None:
        """Bin `shards`, the training shard first, into `datasets`, and prepare to fit them."""
        request, schema = self._request, self._request.schema
        create_loader = functools.partial(
            ShardLoader, self._device, self._communicator, self._store
        )
        loaders = [create_loader(schema, shards[0])]
        loaders += [create_loader(schema.scoring_schema, shard) for shard in shards[1:]]
        with self._time_phase("sketch"):
            if not (setup := request.progress.setup):
                loaders[0].enable_block_cache(self._store.get_available_bytes() // 2)
                self._send_to_client(setup := build_tree_setup(loaders[0], request))
        with self._time_phase("bin"):
            self._configure_fit(setup, shards[0].total_row_count)
            sample_capacity = self._load_datasets(loaders)
            self._device.release_memory()
            self._begin_fit(sample_capacity)
        self.report.reader_name = loaders[0].reader_name
        self.report.counters["rows_moved"] = loaders[0].shuffled_row_count
        self.report.counters["rows_read"] = shards[0].row_count

    def initialize_from_datasets(self, datasets: list[BinnedDataset]) -> None:
        """Prepare to fit the `datasets` of an earlier learner on this store, reading no data."""
        self.datasets = datasets
        self._send_to_client(datasets[0].setup)
        self._configure_fit(datasets[0].setup, datasets[0].total_row_count)
        self._begin_fit(self._choose_sample_capacity(datasets[0].scoring_costs, 0))

    def begin_training(self) -> None:
        transport, output_count = self._communicator.transport, self._objective.output_count
        self._strategy = VotingStrategy(
            self._params.voting, transport.world_size, transport.is_single_host
        )
        # A GPU starts the next round before the host reads the last one's results.
        self.max_pending_results = int(self._device.is_async)
        resumed_round_count = len(self._request.progress.trees) // output_count
        self._round_number = self._setup.ensemble.round_count + resumed_round_count
        self._grower.set_tree_count(self._round_number * output_count)
        self._growth_bytes_sent = 0

    def run_iteration(self) -> Callable[[], RoundResult[TreeUpdate]]:
        self._round_number += 1
        self.report.metadata["voted_rounds"] += self._strategy.mode != "off"
        initial_counters = self._read_counters()
        trees = self._grower.grow_trees(self._round_number, self._strategy.mode)
        self._round_costs = self._read_counters() - initial_counters
        self._growth_bytes_sent += int(self._round_costs[2])
        events.emit(Event.TREES_GROWN)
        scores = {name: item.evaluate_async() for name, item in self._evaluators.items()}
        bias = self._grower.quantizer.position_bias
        bias_values = bias.values if bias else None

        def get_result() -> RoundResult[TreeUpdate]:
            update = TreeUpdate([get_tree() for get_tree in trees], bias_values)
            return RoundResult({name: get_scores() for name, get_scores in scores.items()}, update)

        return get_result

    def end_iteration(self, is_stop_requested: bool) -> bool:
        values = [is_stop_requested, self._curve.should_skip_round(), *self._round_costs]
        stop_fraction, skip_fraction, *mean_costs = self._communicator.allreduce_mean(values)
        self._curve.end_round(self._round_number - self._setup.ensemble.round_count, skip_fraction)
        self._strategy.record_tree(*mean_costs)
        return bool(stop_fraction)

    def end_training(self) -> None:
        self._curve.finish()
        self.report.counters["bytes_exchanged"] = self._growth_bytes_sent
        self.report.counters["bytes_streamed"] += self._grower.pipeline.bytes_gathered

    def _configure_fit(self, setup: TreeSetup, row_count: int) -> None:
        """Resolve the objective, the metrics and the memory plan."""
        params, objective = self._params, setup.ensemble.objective
        if callable(params.objective):
            assert isinstance(objective, CustomObjective)
            objective = objective.with_function(params.objective)
        self._setup, self._objective = setup, objective
        has_queries = bool(self._request.schema.roles.group)
        self._metrics = resolve_metrics(params.eval_metric, objective, has_queries)
        tree_params = TreeParams.from_params(params, len(setup.binning.bin_counts))
        problem = tree_params, setup.binning, row_count, objective.output_count
        self._plan = MemoryPlan.from_budget(
            self._device, self._communicator, self._store.budget, *problem
        )

    def _load_datasets(self, loaders: list[ShardLoader]) -> int:
        """Set `datasets`, and return the sample capacity for which memory was reserved."""
        plan, seed = self._plan, self._params.random_state
        builders = [BinnedPageBuilder(x, self._setup, seed, x is loaders[0]) for x in loaders]
        row_counts = [loader.shard.row_count for loader in loaders]
        sample_capacity = self._choose_sample_capacity(builders[0].row_costs, row_counts[0])
        costs = [plan.compute_row_costs(builders[0].row_costs, sample_capacity > 0)]
        costs += [builder.row_costs for builder in builders[1:]]
        reserved_bytes = plan.fixed_bytes + plan.estimate_sample_bytes(sample_capacity)
        self._store.plan_memory(list(zip(row_counts, costs, strict=True)), reserved_bytes)
        self.datasets = [
            builder.load_pages(index, costs[index], self._metrics if index else [self._objective])
            for index, builder in enumerate(builders)
        ]
        return sample_capacity

    def _choose_sample_capacity(self, scoring_costs: RowCosts, new_row_count: int) -> int:
        """Return the device rows to reserve for each tree's sample, or 0 not to gather it."""
        params, plan, stored = self._params, self._plan, self._store.pages[0]
        positive = self._setup.positive_fraction
        fraction = params.subsample * (positive + (1 - positive) * params.negative_sampling_rate)
        available_bytes = self._store.get_available_bytes(plan.fixed_bytes)
        costs = plan.compute_row_costs(scoring_costs, False)
        new_bytes = new_row_count * (sum(costs.values()) - costs["column_major_bins"])
        is_resident = all(page.tiers["row_major_bins"] == DEVICE_TIER for page in stored)
        if fraction == 1 or (is_resident and new_bytes <= available_bytes):
            return 0
        capacity = estimate_sample_capacity(
            new_row_count + sum(p.row_count for p in stored), fraction
        )
        has_all_features = all(
            page.row_costs["row_major_bins"] == plan.full_row_bytes for page in stored
        )
        max_bytes = available_bytes * (1 if stored else MAX_SAMPLE_MEMORY_FRACTION)
        return (
            capacity
            if has_all_features and plan.estimate_sample_bytes(capacity) <= max_bytes
            else 0
        )

    def _begin_fit(self, sample_capacity: int) -> None:
        """Create `state` and the grower, and send `DataLoaded`."""
        device, communicator, streamer = self._device, self._communicator, self._streamer
        request, objective, roles = self._request, self._objective, self._request.schema.roles
        self.state = state = TrainingState(
            streamer, self._store, self.datasets, self._params.random_state
        )
        rows, *valid_sets = state.page_sets
        totals = DatasetTotals.from_pages(device, communicator, rows, "the training data")
        if not state.base_margins:
            if roles.offset:
                state.initialize_margins(rows.pages, [])
            state.base_margins = objective.compute_base_margins(
                device, communicator, rows, totals, self._params.base_score, bool(roles.offset)
            )
        hessian_scale = self._scale_defaults(objective, rows, totals)
        digested = state.page_sets if self._params.checkpoint else []
        digests = [compute_dataset_digest(streamer, communicator, s.pages) for s in digested]
        self._send_to_client(BaseMargins(state.base_margins))
        self._send_to_client(DataLoaded(hessian_scale, digests))
        valid_pages = [page for page_set in valid_sets for page in page_set.pages]
        state.initialize_margins([*rows.pages, *valid_pages], request.progress.trees)
        self._create_evaluators(valid_sets, objective, self._metrics)
        row_count = self.datasets[0].total_row_count
        self._grower = create_grower(
            *(
                communicator,
                self._store,
                self._params,
                objective,
                self._setup.binning,
                self._plan,
            ),
            *(
                rows,
                totals,
                row_count,
                valid_pages,
                sample_capacity,
                request.progress.position_bias,
            ),
        )
        self._curve = TrainingCurveRecorder(device, rows, totals, objective, self._metrics)
        self.report.row_count = sum(page.row_count for page in rows.pages)
        query_count = totals.query_count if roles.group else None
        self.report.metadata = {"queries": query_count, "voted_rounds": 0}

    def _read_counters(self) -> np.ndarray:
        communicator = self._communicator
        return np.array(
            [time.perf_counter(), communicator.elapsed_seconds, communicator.bytes_sent]
        )
