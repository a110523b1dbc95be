"""The tree learner's dataset: one pass determines the objective and cuts, and one bins rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.column_statistics import finalize_schema
from tallyboost.data.labels import LabelStatistics
from tallyboost.data.schema import ColumnRoles
from tallyboost.engine.dataset.category_statistics import TargetQuantizer, build_category_encodings
from tallyboost.engine.dataset.loader import ColumnPass, ShardLoader
from tallyboost.engine.dataset.pages import PageBuilder, build_role_buffers, check_training_labels
from tallyboost.engine.dataset.row_hash import assign_folds, compute_row_hashes
from tallyboost.engine.dataset.sketching import compute_global_cuts
from tallyboost.engine.events import Event, emit
from tallyboost.engine.messages import TrainingRequest
from tallyboost.engine.objective_resolution import resolve_objective
from tallyboost.engine.store.page_store import STATE_GROUP, Buffers, Page, RowCosts
from tallyboost.engine.trees.progress import TreeProgress, TreeSetup
from tallyboost.exceptions import JobAbortedError, TallyboostError
from tallyboost.metrics.registry import Metric
from tallyboost.model.tree import TreeEnsemble
from tallyboost.objectives.base import Objective
from tallyboost.objectives.link import LOGIT_LINK
from tallyboost.predictor.tree import TreePredictor
from tallyboost.sketch.binning import BinMapper, Binner


@dataclass(frozen=True)
class BinnedDataset:
    """One worker's binned rows of a dataset. A fit writes only to its `TrainingState`.

    The pages have the bins, labels, weights, positions and query offsets. Two more buffers cannot
    be derived from those: the row hashes for `seed`, which identify the rows, and the margins from
    the offset column or from `init_model`.

    A categorical feature's target statistics are part of the bins. They depend on the labels of all
    training rows, and `seed` selects each row's fold and whether its category is masked. So a fit
    with another seed keeps this seed's folds, and holding out some of these rows would leak labels.

    The pages' tiers reserve memory according to the `MemoryPlan` of the fit that loaded them. A
    later fit that needs more memory for its state and histograms can exceed the budget.
    """

    setup: TreeSetup
    pages: tuple[Page, ...]
    scoring_costs: RowCosts  # of a row with its margins, without the buffers for tree growth
    total_row_count: int  # over all workers
    seed: int


def build_tree_setup(loader: ShardLoader, request: TrainingRequest[TreeProgress]) -> TreeSetup:
    """Scan `loader`'s training data for the objective, cuts and category encodings of `request`."""
    params, row_count = request.params, loader.shard.total_row_count
    cuts = compute_global_cuts(loader, params.max_bin)
    labels = loader.gather_label_statistics()
    labels.check_total_weight()
    ensemble = _create_ensemble(request, labels)
    check_training_labels(loader, ensemble)
    if params.negative_sampling_rate < 1 and ensemble.objective.link != LOGIT_LINK:
        raise TallyboostError(
            f"negative_sampling_rate={params.negative_sampling_rate} requires a logistic "
            f"objective, not {ensemble.objective.name}."
        )
    if params.position and not ensemble.objective.is_ranking:
        raise TallyboostError(
            f"position={params.position!r} requires a ranking objective, "
            f"not {ensemble.objective.name}."
        )
    quantizer = TargetQuantizer.from_labels(labels, ensemble, row_count)
    encodings = build_category_encodings(loader, quantizer, params.random_state)
    negative_count = (labels.class_counts or {}).get((ensemble.classes or (0,))[0], (0,))[0]
    categories = [(e.column, e.categories) for e in (*encodings, *ensemble.encodings)]
    schema = finalize_schema(request.schema, loader.gather_column_statistics(), categories)
    ensemble = replace(ensemble, schema=schema).prepend_encodings(encodings)
    return TreeSetup(ensemble, BinMapper(schema, cuts, encodings), 1 - negative_count / row_count)


def _create_ensemble(
    request: TrainingRequest[TreeProgress], labels: LabelStatistics
) -> TreeEnsemble:
    schema, initial = request.schema, request.progress.init_model
    objective, classes = resolve_objective(request.params, labels, schema.roles.label, initial)
    if initial:
        return replace(initial, schema=schema, objective=objective)
    return TreeEnsemble(schema, objective, classes, (), [])


class BinnedPageBuilder(PageBuilder):
    """Bins `loader`'s shard as `setup` specifies. `is_training` selects out-of-fold statistics."""

    def __init__(self, loader: ShardLoader, setup: TreeSetup, seed: int, is_training: bool) -> None:
        self._setup, self._seed = setup, seed
        device, schema, ensemble = loader.device, loader.schema, setup.ensemble
        predictor = TreePredictor(device, ensemble) if ensemble.trees else None

        # No closure may refer to `self`: a cycle would retain the device's memory after the job.
        def create_pass(features: Sequence[str], is_first: bool) -> ColumnPass:
            # Later passes need no roles, except the queries that determine a category's folds.
            group = None if schema.categorical_set.isdisjoint(features) else schema.roles.group
            roles = schema.roles if is_first else ColumnRoles(group=group)
            binning, first_feature = setup.binning.select_features(features, roles)
            binner = Binner(device, binning)

            def encode_block(block: Block) -> Buffers:
                has_folds = is_training and len(block.category_keys)
                folds = assign_folds(device, block, seed) if has_folds else None
                buffers = {"column_major_bins": binner.bin_block(block, folds)}
                if not is_first:
                    return buffers
                if predictor:
                    buffers["base_margin"] = predictor.predict_margins(block, folds)
                elif (
                    offsets := ensemble.objective.get_margin_offsets(block.role_values)
                ) is not None:
                    buffers["base_margin"] = offsets[None]
                buffers["row_hashes"] = compute_row_hashes(device, block, seed)
                return buffers | build_role_buffers(device, block, ensemble)

            return ColumnPass(binning.schema, encode_block, first_feature)

        features = schema.numeric_features + schema.categorical_features
        groups = [features] if predictor else loader.split_features(features, is_scan=False)
        passes = [create_pass(group, index == 0) for index, group in enumerate(groups)]
        bins = np.empty((len(setup.binning.bin_counts), 0), setup.binning.dtype)
        super().__init__(loader, ensemble, passes, {"column_major_bins": bins})
        self.row_costs[STATE_GROUP] += 4 * ensemble.objective.output_count  # float32 margins

    def load_pages(
        self, dataset_index: int, costs: RowCosts, consumers: Sequence[Objective | Metric]
    ) -> BinnedDataset:
        """Add the shard to the store's dataset `dataset_index`, and return that entire dataset.

        `costs` and `consumers` are those of `build_pages`.
        """
        store, expected = self.loader.store, self.loader.shard.total_row_count
        store.add_pages(dataset_index, *self.build_pages(costs, consumers))
        pages = tuple(store.pages[dataset_index])
        row_count = sum(self.loader.communicator.all_gather(sum(page.row_count for page in pages)))
        if row_count != expected:
            raise JobAbortedError(
                f"The workers store {row_count:,} of {expected:,} rows: retained pages were lost."
            )
        emit(Event.DATASET_BINNED)
        return BinnedDataset(self._setup, pages, self.row_costs, expected, self._seed)
