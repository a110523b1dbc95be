"""The client's side of training: it records rounds, runs callbacks and decides when to stop."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallyboost.console import escape_unprintable, write_line
from tallyboost.engine.checkpoint import Checkpoint
from tallyboost.engine.messages import DataLoaded, RoundResult, TrainingRequest, ValidationScores
from tallyboost.exceptions import TallyboostError
from tallyboost.metrics.registry import resolve_metrics
from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.document import EvalHistory, TrainingRecord
from tallyboost.model.tree import TreeEnsemble

logger = logging.getLogger("tallyboost")
LOG_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class Round:
    """The argument of a callback."""

    round: int  # from 1
    metrics: ValidationScores  # such as {"valid": {"auc": 0.93}}


Callback = Callable[[Round], Any]


class BestScore(NamedTuple):
    """The best value so far of the last metric on the last validation set."""

    iteration: int  # an index into the history
    dataset_name: str
    metric_name: str
    value: float


class TrainingCoordinator:
    """Applies the rounds of `checkpoint`, then the workers' messages, to `request`.

    Workers run ahead of the client, so rounds that arrive after a stop request are dropped.
    """

    def __init__(
        self,
        request: TrainingRequest,
        callbacks: Sequence[Callback],
        verbose: bool,
        quiet: bool,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._request, self._params, self._progress = request, request.params, request.progress
        self._callbacks, self._verbose, self._checkpoint = callbacks, verbose, checkpoint
        self._should_report_compiling = not quiet  # even without other progress output
        self.completed_round_count = 0
        self.objective_name: str | None = None
        self._history: EvalHistory = {}
        self.best_score: BestScore | None = None  # tracked even without early stopping
        self._final_update: Any = None  # of the round that ends the model: the best, or the last
        self._last_log_time = -math.inf
        if checkpoint and checkpoint.has_setup:
            self._resume(checkpoint)

    def handle_message(self, message: object) -> bool:
        """Process a `message` from rank 0, and return whether the workers should stop."""
        request = self._request
        if isinstance(message, RoundResult):
            if request.remaining_round_count:
                self._record_round(message)
                self._publish_round(message)
        elif isinstance(message, DataLoaded):
            request.hessian_scale = message.hessian_scale
            if self._checkpoint:
                self._checkpoint.save_or_verify_setup(message.digests)
        elif isinstance(message, str):
            logger.info(message)
            if self._should_report_compiling:
                write_line(f"tallyboost is {message}")
            self._should_report_compiling = False
        else:
            self._progress.apply_setup(message)
            if not self.objective_name:
                self._resolve_metric()
        return not request.remaining_round_count

    def build_result(self) -> tuple[TreeEnsemble | LinearModel, TrainingRecord]:
        """Return the model, which ends at the best round after early stopping, and its record."""
        request, best, update = self._request, self._best_iteration, self._final_update
        bias = self._progress.get_position_bias(update) if self._params.position else None
        params, scale = request.scaled_params.to_saved_dict(), request.hessian_scale or 1.0
        record = TrainingRecord(params, self._history, best, bias, scale)
        return self._progress.build_model(self._get_final_round(), update), record

    def get_state(self) -> tuple[TrainingRequest, EvalHistory]:
        """Return the request and the history, which the monitor's thread may only read."""
        return self._request, self._history

    def update_importances(self, totals: Counter[str], cursor: int) -> int:
        """Update the feature importances in `totals`. `cursor` is the last call's result, or 0."""
        return self._progress.update_importances(totals, cursor)

    @property
    def _best_iteration(self) -> int | None:
        best = self.best_score
        return best.iteration if best and self._params.early_stopping_rounds else None

    def _get_final_round(self) -> int:
        best = self._best_iteration
        return self.completed_round_count if best is None else best + 1

    def _resume(self, checkpoint: Checkpoint) -> None:
        self._resolve_metric()
        request, last_update = self._request, None
        for result, was_stopped in checkpoint.read_rounds():
            if request.remaining_round_count:
                self._record_round(result)
                last_update = result.update
                # A call without callbacks continues past a callback's stop.
                request.remaining_round_count *= not (was_stopped and self._callbacks)
        if (round_count := self.completed_round_count) and not (last_update and self._final_update):
            raise TallyboostError(
                f"The checkpoint {self._params.checkpoint} no longer has the weights for "
                f"{round_count} epochs. Increase epochs, or set checkpoint to another directory."
            )
        self._log(f"resuming after round {round_count}")

    def _resolve_metric(self) -> None:
        model = self._progress.get_initial_model()
        schema, self.objective_name = model.schema, model.objective.name
        has_groups = bool(schema.roles.group)
        self._metric = resolve_metrics(self._params.eval_metric, model.objective, has_groups)[-1]
        classes = f" of {len(model.classes)} classes" if model.classes else ""
        features = f"{len(schema.features)} features"
        features += " and sparse rows" * bool(schema.sparse_columns)
        self._log(f"objective {self.objective_name}{classes}, {features}")

    def _record_round(self, result: RoundResult) -> None:
        # The update is None if the checkpoint has pruned it.
        has_converged = result.update is not None and self._progress.apply_update(result.update)
        self.completed_round_count += 1
        self._request.remaining_round_count -= 1
        for name, scores in result.scores.items():
            for metric, value in scores.items():
                self._history.setdefault(name, {}).setdefault(metric, []).append(value)
        if self._update_best_score() or has_converged:
            self._request.remaining_round_count = 0
        if self._get_final_round() == self.completed_round_count:
            self._final_update = result.update

    def _publish_round(self, result: RoundResult) -> None:
        request, number = self._request, self.completed_round_count
        if self._checkpoint:
            self._checkpoint.append_round(result, {number, self._get_final_round()})
        if any([callback(Round(number, result.scores)) for callback in self._callbacks]):
            request.remaining_round_count = 0
            if self._checkpoint:
                self._checkpoint.append_stop_marker()
        now = time.monotonic()
        if not request.remaining_round_count or now - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            scores = [f"{n} {m} {v:.5g}" for n, s in result.scores.items() for m, v in s.items()]
            self._log(", ".join([f"round {number} of {self._params.max_rounds}", *scores]))

    def _update_best_score(self) -> bool:
        """Compare the last round with `best_score`, and return whether early stopping triggers."""
        if not self._request.valid_names:
            return False
        stopping_rounds, metric = self._params.early_stopping_rounds, self._metric
        name, best = self._request.valid_names[-1], self.best_score
        iteration, value = self.completed_round_count - 1, self._history[name][metric.name][-1]
        if stopping_rounds and math.isnan(value):
            raise TallyboostError(
                f"Early stopping cannot use {metric.name} on {name!r}, which has only one class."
            )
        if not best or metric.get_signed_score(value) > metric.get_signed_score(best.value):
            self.best_score = best = BestScore(iteration, name, metric.name, value)
        return bool(stopping_rounds and iteration - best.iteration >= stopping_rounds)

    def _log(self, message: str) -> None:
        logger.info(message := escape_unprintable(message))
        if self._verbose:
            print(message, file=sys.stderr, flush=True)
