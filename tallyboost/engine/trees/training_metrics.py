"""Periodically scores the training rows for the monitor's curve. It never affects the model.

Each worker emits sums over its local rows and the client combines them. There is no collective
operation, so a worker that fails here blocks no other. Workers only agree on the rounds to score.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, override

from tallyboost.devices.base import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine import events
from tallyboost.engine.circuit_breaker import CircuitBreaker
from tallyboost.engine.events import Event
from tallyboost.metrics.evaluator import MetricEvaluator
from tallyboost.metrics.registry import Metric, parse_metric
from tallyboost.objectives.base import Objective
from tallyboost.objectives.link import SOFTMAX_LINK
from tallyboost.objectives.rows import DatasetTotals, RowPages

MAX_TIME_FRACTION = 0.008  # of training time, excluding ALWAYS_SCORED_ROUNDS and the last round
MIN_INTERVAL_SECONDS = 0.05
ALWAYS_SCORED_ROUNDS = (1, 3, 8)  # a learning curve changes fastest in its first rounds

# By metric name: the final value, or a worker's (score sum, query weight sum) followed by the
# dataset's (weight sum, weighted label sum).
MetricSums = dict[str, Any]


class TrainingCurveRecorder:
    """Emits TRAINING_SCORED with `metrics` over `pages`. Does nothing if it has no handler."""

    def __init__(
        self,
        device: Device,
        pages: RowPages,
        totals: DatasetTotals,
        objective: Objective,
        metrics: Sequence[Metric],
    ) -> None:
        self._device, self._breaker = device, CircuitBreaker("the training curve")
        self._pending: Callable[[], None] | None = None
        self._next_score_time, self._last_round, self._last_scored_round = 0.0, 0, 0
        self._evaluator: MetricEvaluator | None = None
        if not events.has_handler(Event.TRAINING_SCORED):
            return
        with self._breaker:
            if metrics := _select_metrics(metrics, objective):
                reducer = _NullReducer()
                evaluator = _LocalSumEvaluator(device, reducer, pages, totals, objective, metrics)
                evaluator.evaluate_async()()  # a warm-up, so that loading kernels is not timed
                self._evaluator = evaluator

    def should_skip_round(self) -> bool:
        """Return this worker's vote against scoring the current round. Call it once per round."""
        self._flush()  # enqueued a round ago, so a GPU has completed it
        is_too_soon = time.perf_counter() < self._next_score_time
        return not self._evaluator or self._breaker.is_tripped or is_too_soon

    def end_round(self, round_number: int, skip_fraction: float) -> None:
        """Score `round_number` if it is due. `skip_fraction` of the workers voted to skip it."""
        self._last_round = round_number
        if not skip_fraction or round_number in ALWAYS_SCORED_ROUNDS:
            self._score_round(round_number)

    def finish(self) -> None:
        """Score the last round, and emit any pending sums."""
        self._score_round(self._last_round)
        self._flush()

    def _score_round(self, number: int) -> None:
        if not self._evaluator or self._breaker.is_tripped or number == self._last_scored_round:
            return
        self._flush()
        device = self._device
        with self._breaker:
            start_time, start_event = time.perf_counter(), device.record_timestamp()
            get_sums = self._evaluator.evaluate_async()
            end_event, host_seconds = device.record_timestamp(), time.perf_counter() - start_time

            def emit_sums() -> None:
                flush_time = time.perf_counter()
                events.emit(Event.TRAINING_SCORED, number, get_sums())
                # This does not block: `end_event` follows the sums, which have arrived.
                seconds = max(device.get_elapsed_seconds(start_event, end_event), host_seconds)
                seconds += time.perf_counter() - flush_time
                interval = max(seconds / MAX_TIME_FRACTION, MIN_INTERVAL_SECONDS)
                self._next_score_time = start_time + interval

            self._pending, self._last_scored_round = emit_sums, number

    def _flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._breaker:
                pending()


def combine_metric_sums(name: str, worker_sums: Sequence[Any]) -> float:
    """Return the metric `name` from `worker_sums`, each worker's entry of `MetricSums` for it."""
    if isinstance(worker_sums[0], float):
        return worker_sums[0]
    total, query_weight = (sum(sums[index] for sums in worker_sums) for index in (0, 1))
    metric, (weight, weighted_label) = parse_metric(name), worker_sums[0][2:]
    if metric.query_score or metric.compute_auc:  # an AUC is summed only if it is per query
        return total / query_weight if query_weight else float("nan")
    return metric.finalize(total / weight, weighted_label / weight)


def _select_metrics(metrics: Sequence[Metric], objective: Objective) -> list[Metric]:
    """Exclude a global AUC, which needs communication, and functions, which are for validation."""

    def is_summable(metric: Metric) -> bool:
        # Only a multiclass objective has checked that each label is a valid margin index.
        is_safe = metric.link != SOFTMAX_LINK or objective.link == SOFTMAX_LINK
        is_safe &= objective.label_shift is None or metric.name != "calibration"
        return bool(metric.loss or metric.query_score) and is_safe

    selected = [*filter(is_summable, metrics)]
    return selected or [*filter(is_summable, [parse_metric(objective.default_metric)])]


class _NullReducer:
    def allreduce(self, array: Array) -> None:
        """Leave `array` unchanged."""


class _LocalSumEvaluator(MetricEvaluator):
    """Returns `MetricSums` instead of final values."""

    @override
    def _mean(self, metric: Metric, sums: list[float]) -> Any:
        query_weight = sums[1] if metric.query_score else 0.0
        return sums[0], query_weight, self._totals.weight, self._totals.weighted_label
