"""The linear learner: it computes feature statistics, shuffles the rows, then runs epochs."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tallyboost.devices.primitives import Array
from tallyboost.engine import events
from tallyboost.engine.dataset.row_hash import compute_dataset_digest
from tallyboost.engine.events import Event
from tallyboost.engine.learner import Learner
from tallyboost.engine.linear.dataset import LinearDataset
from tallyboost.engine.linear.problem import LinearProblem
from tallyboost.engine.linear.progress import LinearProgress, SolverState
from tallyboost.engine.linear.sgd import ParallelSgd
from tallyboost.engine.linear.solver import LinearSolver
from tallyboost.engine.messages import DataLoaded, RoundResult
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import Page
from tallyboost.engine.store.streaming import BufferAccess, PageView
from tallyboost.exceptions import TallyboostError
from tallyboost.io.sharding import Shard
from tallyboost.metrics.evaluator import MetricEvaluator
from tallyboost.metrics.registry import get_linear_loss_metric
from tallyboost.model.serialization.document import compute_fingerprint
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.rows import DatasetTotals
from tallyboost.predictor.linear import ROW_ARRAY_DTYPES, compute_linear_margins

PREDICT_ACCESS = BufferAccess(tuple(ROW_ARRAY_DTYPES), ("margin",))
BASE_MARGIN_ACCESS = BufferAccess(("base_margin",), ("margin",))


class LinearLearner(Learner[LinearProgress]):
    """Its setup message is the initial `LinearModel`, and a round's update is a `SolverState`.

    Every minibatch has rows from the entire dataset, so a new attempt reloads all of it. It resumes
    from the last epoch that the client received.
    """

    progress_class = LinearProgress

    def initialize(self, shards: list[Shard]) -> None:
        request, context = self._request, (self._device, self._communicator)
        with self._time_phase("sketch"):
            self._data = data = LinearDataset(self._communicator, self._store, request, shards)
        with self._time_phase("bin"):
            data.load_pages()
            self._device.release_memory()
            model, objective = data.model, data.model.objective
            rows, *valid_sets = (PageSet(self._streamer, pages) for pages in data.pages)
            self._totals = totals = DatasetTotals.from_pages(*context, rows, "the training data")
            self._loss_metric = get_linear_loss_metric(objective)
            self._loss_evaluators: dict[int, tuple[list[Page], MetricEvaluator]] = {}
            self._create_evaluators(valid_sets, objective, data.metrics)
            # The training rows' weights already include scale_pos_weight.
            objective = replace(objective, options=LossOptions())
            if not (request.progress.init_model or request.progress.checkpoint_model):
                if has_offset := bool(request.schema.roles.offset):
                    self._set_margins(data.pages[0], self._device.xp.asarray(model.weights))
                margins = objective.compute_base_margins(*context, rows, totals, None, has_offset)
                model.weights[:, model.encoded_features.dense_count] = margins
            scale = self._scale_defaults(objective, rows, totals)
            self._send_to_client(model)
            digests = self._compute_digests() if self._params.checkpoint else []
            self._send_to_client(DataLoaded(scale, digests))
        self.report.row_count = sum(page.row_count for page in data.pages[0])
        self.report.reader_name = data.reader_name
        self.report.counters["rows_moved"] = data.shuffled_row_count
        self.report.counters["rows_read"] = shards[0].row_count

    def begin_training(self) -> None:
        data, state = self._data, self._request.progress.solver_state
        weights = data.model.weights.take(data.weight_order, axis=1)
        loss = self._compute_loss(self._device.xp.asarray(weights), data.schedule.step_count)
        if math.isinf(loss):
            label = self._request.schema.roles.label
            raise TallyboostError(f"The loss overflows. Scale down {label!r}, or the weights.")
        self._solver = solver = self._create_solver(loss)
        if state:
            self._state = replace(state, weights=state.weights.take(data.weight_order, axis=1))
        elif self._request.remaining_round_count:
            self._state = solver.initialize_state(weights, loss)

    def run_iteration(self) -> Callable[[], RoundResult[SolverState]]:
        data, xp = self._data, self._device.xp
        self._state = state = self._solver.run_epoch(self._state)
        update = replace(state, weights=state.weights.take(data.inverse_order, axis=1))
        if valid_pages := [*itertools.chain(*data.pages[1:])]:
            unseen_weights = data.model.encoded_features.compute_unseen_weights(update.weights)
            self._set_margins(valid_pages, xp.asarray(np.hstack([state.weights, unseen_weights])))
        scores = {name: item.evaluate_async()() for name, item in self._evaluators.items()}
        events.emit(Event.TRAINING_SCORED, state.epoch, {"penalised loss": float(state.loss)})
        return lambda: RoundResult(scores, update)

    def end_iteration(self, is_stop_requested: bool) -> bool:
        return any(self._communicator.all_gather(self._state.is_finished or is_stop_requested))

    def end_training(self) -> None:
        self.report.metadata["partitions"] = self._data.schedule.partition_count
        self.report.metadata["combine_interval"] = self._data.schedule.batch_size

    def _create_solver(self, initial_loss: float) -> LinearSolver:
        data, params, model = self._data, self._params, self._data.model
        dense_count = model.encoded_features.dense_count
        mean_weight = self._totals.weight / data.schedule.row_count
        sparse_order = data.weight_order[dense_count + 1 :] - dense_count - 1
        assert model.objective.linear_loss
        problem = LinearProblem(
            loss=model.objective.linear_loss,
            is_multiclass=model.objective.is_multiclass,
            output_count=len(model.weights),
            dense_count=dense_count,
            schedule=data.schedule,
            nonzero_counts=data.statistics.nonzero_counts[sparse_order],
            square_sums=data.statistics.square_sums[sparse_order],
            max_abs_values=data.statistics.max_abs_values,
            mean_weight=mean_weight,
            l1=params.l1 / mean_weight,
            l2=params.l2 / mean_weight,
        )
        is_squared_error = model.objective.name == "reg:squarederror"
        label_scale = (math.sqrt(initial_loss) or 1.0) if is_squared_error else 1.0
        max_bytes = self._store.budget.workspace_bytes // 2
        sgd = ParallelSgd(
            self._communicator, self._streamer, data.step_pages, problem, label_scale, max_bytes
        )
        # A reference cycle would retain the device arrays after the job ends or fails.
        compute_loss = functools.partial(LinearLearner._compute_loss, weakref.proxy(self))
        return LinearSolver(self._device, sgd, problem, compute_loss, params)

    def _compute_loss(self, weights: Array, step_count: int) -> float:
        """The penalised mean loss on the rows of the first epoch's last `step_count` steps."""
        data, totals, params = self._data, self._totals, self._params
        if step_count not in self._loss_evaluators:
            steps = data.schedule.get_epoch_order(0)[0][-step_count:]
            pages = [page for step in steps for page in data.step_pages[step]]
            subset = replace(totals, weight=totals.weight * step_count / data.schedule.step_count)
            args = PageSet(self._streamer, pages), subset, data.model.objective, [self._loss_metric]
            evaluator = MetricEvaluator(self._device, self._communicator, *args)
            self._loss_evaluators[step_count] = pages, evaluator
        pages, evaluator = self._loss_evaluators[step_count]
        self._set_margins(pages, weights)
        (loss,) = evaluator.evaluate_async()().values()
        magnitudes = np.abs(self._device.to_host(weights), dtype=float)
        if not np.isfinite(magnitudes).all():
            return math.inf
        magnitudes[:, data.model.encoded_features.dense_count] = 0
        penalty = params.l1 * magnitudes.sum() + params.l2 / 2 * (magnitudes * magnitudes).sum()
        return float(loss + penalty / totals.weight)

    def _set_margins(self, pages: Sequence[Page], weights: Array) -> None:
        device, dense_count = self._device, self._data.model.encoded_features.dense_count
        access, intercepts = PREDICT_ACCESS, weights[:, dense_count : dense_count + 1].copy()
        if np.count_nonzero(weights) == np.count_nonzero(intercepts):  # so no feature is read
            access, dense_count, weights = BASE_MARGIN_ACCESS, 0, intercepts

        def fill_margins(view: PageView) -> None:
            arrays = {n: a for n, a in view.arrays.items() if n in (*access.reads, "margin")}
            compute_linear_margins(device, arrays, dense_count, weights)

        self._streamer.for_each_page(pages, access, fill_margins)

    def _compute_digests(self) -> list[int]:
        """A row's margin under random weights serves as a hash of its features."""
        model, digests = self._data.model, []
        weights = np.random.RandomState(0).uniform(-1, 1, model.weights.shape).astype(np.float32)
        unseen_count = len(model.encoded_features.vocabularies)  # weights of unseen categories
        weights = np.pad(weights, ((0, 0), (0, unseen_count)))
        for pages in self._data.pages:
            self._set_margins(pages, self._device.xp.asarray(weights))
            views = [replace(page, buffers=dict(page.buffers)) for page in pages]
            for view in views:
                view.buffers["base_margin"] = view.buffers["margin"]
            digests.append(compute_dataset_digest(self._streamer, self._communicator, views))
        digests[0] += compute_fingerprint(model)
        return digests
