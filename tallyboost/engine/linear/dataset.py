"""Reads a worker's shards twice: to determine the linear model's features, then to build pages."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.data.column_statistics import finalize_schema
from tallyboost.data.schema import ColumnRoles
from tallyboost.engine.dataset.loader import ShardLoader
from tallyboost.engine.dataset.pages import check_labels, check_training_labels
from tallyboost.engine.linear.feature_statistics import FeatureStatisticsCollector
from tallyboost.engine.linear.minibatches import MinibatchSchedule
from tallyboost.engine.linear.page_builder import LinearPageBuilder, estimate_linear_row_bytes
from tallyboost.engine.linear.problem import LinearProblem
from tallyboost.engine.linear.progress import LinearProgress
from tallyboost.engine.messages import TrainingRequest
from tallyboost.engine.objective_resolution import resolve_objective
from tallyboost.engine.store.page_store import PageStore
from tallyboost.io.sharding import Shard
from tallyboost.metrics.registry import resolve_metrics
from tallyboost.model.linear import LinearModel, widen_integers
from tallyboost.predictor.linear_rows import LinearRowEncoder

BYTES_PER_WEIGHT = 48  # for each weight's copies and accumulators


class LinearDataset:
    """Scans `shards[0]`, the training shard, and builds the initial `model` for `request`."""

    def __init__(
        self,
        communicator: Communicator,
        store: PageStore,
        request: TrainingRequest[LinearProgress],
        shards: list[Shard],
    ) -> None:
        self._device, self._communicator, self._store = communicator.device, communicator, store
        self._request, self._params, schema = (
            request,
            request.params,
            widen_integers(request.schema),
        )
        self._loaders = [ShardLoader(self._device, communicator, store, schema, s) for s in shards]
        self.schedule = MinibatchSchedule.from_params(
            self._params, self._device.device_type, shards[0].total_row_count
        )
        previous = request.progress.checkpoint_model or request.progress.init_model
        collector = self._collect_statistics(previous)
        model = self._create_model(previous)
        features = model.encoded_features
        self._leaking_indices = (
            collector.find_leaking_vocabularies(features) if model.classes else []
        )
        vocabularies = tuple(
            replace(vocabulary, row_counts=()) if index in self._leaking_indices else vocabulary
            for index, vocabulary in enumerate(features.vocabularies)
        )
        self.model = replace(model, encoded_features=replace(features, vocabularies=vocabularies))
        check_training_labels(self._loaders[0], self.model)
        self.metrics = resolve_metrics(self._params.eval_metric, self.model.objective, False)
        self.weight_order = LinearProblem.compute_weight_order(self.statistics)
        self.inverse_order = np.empty_like(self.weight_order)
        self.inverse_order[self.weight_order] = np.arange(len(self.weight_order))

    def load_pages(self) -> None:
        """Set `pages`, by dataset, and `step_pages`, the training pages by step."""
        store, model, schedule = self._store, self.model, self.schedule
        schema, (loader, *valid_loaders) = model.read_schema, self._loaders
        partition_count = -(-schedule.partition_count // self._communicator.world_size)
        row_count = partition_count * schedule.step_count * schedule.batch_size
        sizes = [(row_count, self._nonzero_counts.sum() / schedule.row_count)]
        for valid in valid_loaders:
            mean_entry_count = valid.mean_nonzero_count + len(schema.categorical_features)
            sizes.append((valid.shard.row_count, mean_entry_count))
        row_costs = [(count, estimate_linear_row_bytes(model, entries)) for count, entries in sizes]
        store.plan_memory(row_costs, BYTES_PER_WEIGHT * model.weights.size)
        arguments = self._device, schema, model.encoded_features, self.inverse_order
        builder, valid_builder = (
            LinearPageBuilder(
                self._communicator, store, model, encoder, bool(self._params.checkpoint)
            )
            for encoder in (
                LinearRowEncoder(*arguments, True, self._leaking_indices),
                LinearRowEncoder(*arguments),
            )
        )
        blocks = loader.iter_blocks(schema, loader.compute_batch_size())
        self.step_pages = builder.build_step_pages(
            blocks, loader.create_empty_block(schema), schedule, self._nonzero_counts
        )
        self.pages = [list(itertools.chain(*self.step_pages))]
        for valid in valid_loaders:
            blocks = valid.iter_blocks(schema, min(valid.compute_batch_size(), store.rows_per_page))
            self.pages.append(valid_builder.build_local_pages(blocks))
            check_labels(valid, model, self.metrics)
        for dataset_index, pages in enumerate(self.pages):
            store.add_pages(dataset_index, pages, [])
        self.reader_name, self.shuffled_row_count = loader.reader_name, builder.shuffled_row_count

    def _collect_statistics(self, previous: LinearModel | None) -> FeatureStatisticsCollector:
        """Set `statistics`, and the number of sparse entries in each minibatch."""
        device, loader, schedule = self._device, self._loaders[0], self.schedule
        nonzero_counts, schema = device.xp.zeros(schedule.batch_count, np.int64), loader.schema
        sparse_bytes = int(16 * loader.mean_nonzero_count * loader.shard.row_count)
        # On a CPU, a page's memory is committed only as it is filled, while blocks are freed.
        needs_headroom = (
            device.has_device_memory or schema.sparse_columns or schema.categorical_features
        )
        available_bytes = int(self._store.get_available_bytes() * (0.75 if needs_headroom else 1))
        loader.enable_block_cache(available_bytes - sparse_bytes)
        collector = FeatureStatisticsCollector(
            loader,
            self._params.hash_bits,
            previous.encoded_features if previous else None,
            self._request.includes_zero_weight_rows,
        )
        collector.scan_columns()
        loader.gather_label_statistics().check_total_weight()
        if schema.sparse_columns:
            weights_only = schema.select_features((), ColumnRoles(weight=schema.roles.weight))
            sparse_schema = replace(weights_only, sparse_columns=schema.sparse_columns)
            for block in loader.iter_blocks(
                sparse_schema, loader.compute_batch_size(), keep_cache=True
            ):
                assert block.sparse is not None
                collector.add_sparse_rows(block.sparse, block.weights)
                lengths = device.xp.asarray(np.diff(block.sparse.offsets), np.float64)
                batch_indices = schedule.assign_rows(device, block.first_row, block.row_count)
                counts = device.xp.bincount(batch_indices, lengths, schedule.batch_count)
                nonzero_counts += counts.astype(np.int64)
            self._communicator.allreduce(nonzero_counts)
        category_counts = len(schema.categorical_features) * schedule.compute_batch_sizes(device)
        self._nonzero_counts = device.to_host(nonzero_counts) + category_counts.ravel()
        self.statistics = collector.compute_statistics()
        return collector

    def _create_model(self, previous: LinearModel | None) -> LinearModel:
        params, loader, features = self._params, self._loaders[0], self.statistics.encoded_features
        labels, schema = loader.gather_label_statistics(), self._request.schema
        names = [vocabulary.names for vocabulary in features.vocabularies]
        categories = zip(schema.categorical_features, names, strict=True)
        schema = finalize_schema(schema, loader.gather_column_statistics(), categories)
        objective, classes = resolve_objective(params, labels, schema.roles.label, previous)
        if previous:
            old = previous.encoded_features
            if self._request.progress.checkpoint_model and np.array_equal(
                features.indices, old.indices
            ):
                # The checkpoint's epochs store weights in these units.
                features = replace(features, index_scales=old.index_scales)
            weights = features.remap_weights(old, previous.weights)
        else:
            weights = np.zeros((objective.output_count, features.offsets[-1]), np.float32)
        return LinearModel(schema, objective, classes, features, weights)
