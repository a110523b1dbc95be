"""Runs epochs. Selects step sizes by trial runs, and reverts any epoch that increases the loss."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.linear import lbfgs
from tallyboost.engine.linear.problem import LinearProblem
from tallyboost.engine.linear.progress import SolverState
from tallyboost.engine.linear.sgd import ParallelSgd, StepSizes
from tallyboost.exceptions import TallyboostError
from tallyboost.optim.parameter_server import ParameterServer
from tallyboost.optim.serialization import OptimizerState
from tallyboost.params.definitions import Params

TRIAL_ROW_COUNT = 100_000
MIN_TRIAL_PARTITION_ROWS = 400  # a shorter trial would favour too high a learning rate
SEARCH_FACTOR, MAX_SEARCH_STEPS = 4.0, 5  # between successive trials, and in one direction
RATE_DECAY_STEPS = 4.0  # steps after which the first epoch's learning rate has halved
MAX_NEWTON_STEP_SIZE = 8.0
RATE_GROWTH_FACTOR = 1.25  # of the step sizes, after an epoch that reduces the loss
MIN_RATE_SCALE, SECOND_EPOCH_RATE_SCALE, MAX_RATE_SCALE = 2.0**-30, 0.5, 4.0
MIN_SGD_EPOCHS = 4  # before L-BFGS is tried
N_ITER_NO_CHANGE = 3  # consecutive epochs that change the loss by less than the tolerance
# With a value of this z-score, L-BFGS crosses plateaus and needs more epochs.
OUTLIER_Z_SCORE, OUTLIER_N_ITER_NO_CHANGE = 20.0, 12
# The limits up to which combine="auto" tries the exact SymSGD combiner.
MAX_SOUND_FEATURES, MAX_SOUND_COST = 32, 1 << 27
# A combined step is already a complete update, whereas tb.optim's defaults expect a gradient.
DEFAULT_OPTIMIZER_RATES = {"sgd": 1.0, "adagrad": 1.0, "adadelta": 1.0, "adam": 0.1}
# Given weights and a step count, writes those steps' margins and returns the penalized mean loss.
LossEvaluator = Callable[[Array, int], float]


class LinearSolver:
    """Minimizes `problem` by epochs of `sgd` or of L-BFGS, as measured by `evaluate_loss`."""

    def __init__(
        self,
        device: Device,
        sgd: ParallelSgd,
        problem: LinearProblem,
        evaluate_loss: LossEvaluator,
        params: Params,
    ) -> None:
        self._device, self._sgd, self._problem = device, sgd, problem
        self._evaluate_loss, self._params = evaluate_loss, params
        self._evaluated_weights: np.ndarray | None = None  # whose margins are in the pages
        self._allows_lbfgs = problem.loss.is_smooth and not (problem.l1 or params.optimizer)

    def initialize_state(self, weights: np.ndarray, loss: float) -> SolverState:
        """Select the step sizes and the combiner by trials from `weights`, whose loss is `loss`."""
        problem, schedule = self._problem, self._problem.schedule
        fixed_rate, combine = self._params.learning_rate, self._params.combine
        trial_rows = max(TRIAL_ROW_COUNT // schedule.partition_count, MIN_TRIAL_PARTITION_ROWS)
        step_count = min(-(-trial_rows // schedule.batch_size), schedule.step_count)

        @functools.cache
        def run_trial(sizes: StepSizes) -> float:
            updated, _ = self._run_steps(SolverState(weights, loss, 0, 0, 0), sizes, step_count)
            return self._evaluate_loss(updated, step_count)

        sizes = StepSizes(fixed_rate or 0.25 / problem.row_curvature, 0.5)
        if not fixed_rate:
            sizes = _search_step_size(run_trial, sizes, "learning_rate")
        if problem.weight_count > problem.private_count:
            sizes = _search_step_size(run_trial, sizes, "newton_step_size")
        allows_sound, sound_rate = problem.loss.is_smooth and not problem.l1, 0.0
        is_cheap = problem.private_count <= MAX_SOUND_FEATURES and problem.output_count == 1
        is_cheap &= schedule.row_count * problem.private_count**2 <= MAX_SOUND_COST
        if allows_sound and (combine == "sound" or (combine == "auto" and is_cheap)):
            rate = fixed_rate or sizes.learning_rate / schedule.partition_count
            sound = replace(sizes, is_sound=True, learning_rate=rate)
            sound = sound if fixed_rate else _search_step_size(run_trial, sound, "learning_rate")
            if combine == "sound" or run_trial(sound) < run_trial(sizes):
                sound_rate = sound.learning_rate
        return SolverState(weights, loss, sizes.learning_rate, sizes.newton_step_size, sound_rate)

    def run_epoch(self, last: SolverState) -> SolverState:
        """Run the epoch after `last`. All but the first epoch start from the full gradient."""
        gradient = None
        if last.epoch:
            if self._evaluated_weights is not last.weights:
                self._compute_loss(last.weights)
            gradient = self._sgd.compute_full_gradient()
            if self._allows_lbfgs and lbfgs.get_history_size(last.weights):
                last = replace(last, lbfgs_history=self._extend_history(last, gradient))
        # Select the method whose last epoch reduced the loss more.
        has_history = last.lbfgs_history is not None
        is_better = last.lbfgs_improvement is None or last.lbfgs_improvement >= last.sgd_improvement
        if has_history and last.epoch >= MIN_SGD_EPOCHS and is_better:
            state, loss = self._run_lbfgs_epoch(last)
        else:
            state, loss = self._run_sgd_epoch(last, gradient)
        is_stalled = abs(last.loss - loss) <= self._params.tolerance * last.loss
        stalled_count = (last.stalled_epoch_count + 1) * is_stalled
        has_outliers = has_history and (self._problem.max_abs_values > OUTLIER_Z_SCORE).any()
        max_stalled = OUTLIER_N_ITER_NO_CHANGE if has_outliers else N_ITER_NO_CHANGE
        is_finished = stalled_count >= max_stalled or state.learning_rate_scale < MIN_RATE_SCALE
        return replace(
            state, epoch=last.epoch + 1, stalled_epoch_count=stalled_count, is_finished=is_finished
        )

    def _run_sgd_epoch(
        self, last: SolverState, gradient: Array | None
    ) -> tuple[SolverState, float]:
        """Return the next state, and the epoch's loss even if the epoch is reverted."""
        rate = last.sound_learning_rate or last.learning_rate
        sizes = StepSizes(rate, last.newton_step_size, bool(last.sound_learning_rate))
        scale = last.learning_rate_scale
        if gradient is not None:
            start = self._device.xp.asarray(last.weights)
            self._sgd.set_full_gradient(start, gradient, rate * scale)
        updated, optimizer_state = self._run_steps(last, sizes, self._problem.schedule.step_count)
        loss = self._compute_loss(weights := self._device.to_host(updated))
        if loss <= last.loss:
            scale = min(scale * RATE_GROWTH_FACTOR, MAX_RATE_SCALE)
            scale = scale if last.epoch else SECOND_EPOCH_RATE_SCALE
            state = replace(last, weights=weights, loss=loss, optimizer_state=optimizer_state)
            return replace(state, sgd_improvement=last.loss - loss, learning_rate_scale=scale), loss
        # The epoch is reverted, but a lower learning rate may still reduce the loss.
        state = replace(last, sgd_improvement=last.sgd_improvement / 4)
        if sizes.is_sound and self._params.combine == "auto":
            return replace(state, sound_learning_rate=0.0), loss
        return replace(state, learning_rate_scale=scale / (2 if loss < 2 * last.loss else 8)), loss

    def _run_lbfgs_epoch(self, last: SolverState) -> tuple[SolverState, float]:
        assert last.lbfgs_history is not None
        start = last.weights, last.loss, self._problem.row_curvature
        weights, loss = lbfgs.run_line_search(last.lbfgs_history, *start, self._compute_loss)
        return replace(last, weights=weights, loss=loss, lbfgs_improvement=last.loss - loss), loss

    def _extend_history(self, last: SolverState, gradient: Array) -> np.ndarray:
        penalty = self._problem.l2 * last.weights
        penalty[:, self._problem.dense_count] = 0
        mean = (self._device.to_host(gradient) + penalty) / self._problem.schedule.row_count
        return lbfgs.extend_history(last.lbfgs_history, last.weights, mean)

    def _compute_loss(self, weights: np.ndarray) -> float:
        self._evaluated_weights, step_count = weights, self._problem.schedule.step_count
        return self._evaluate_loss(self._device.xp.asarray(weights), step_count)

    def _run_steps(
        self, last: SolverState, sizes: StepSizes, step_count: int
    ) -> tuple[Array, dict[str, OptimizerState] | None]:
        weights, scale = self._device.xp.array(last.weights), last.learning_rate_scale
        server = self._create_server(weights, last)
        for step, run_step in enumerate(self._sgd.iter_steps(weights, last.epoch, step_count)):
            decay = 1.0 if last.epoch else RATE_DECAY_STEPS / (RATE_DECAY_STEPS + step)
            rate_scale = scale * decay
            # In the first epoch, a rare weight is the mean of the estimates of the steps so far.
            newton_size = sizes.newton_step_size * scale / (1 if last.epoch else 1 + step)
            previous = weights.copy() if server else None
            run_step(StepSizes(sizes.learning_rate * rate_scale, newton_size, sizes.is_sound))
            if server:
                self._apply_optimizer(server, previous, weights, rate_scale)
        return weights, server.state() if server else None

    def _create_server(self, weights: Array, last: SolverState) -> ParameterServer | None:
        """Every worker has an identical replica, so only the combined step is transferred."""
        if not (config := self._params.optimizer):
            return None
        server, default_rate = ParameterServer(), DEFAULT_OPTIMIZER_RATES[config["name"]]
        server.add("weights", weights, {"learning_rate": default_rate, **config})
        if last.optimizer_state:
            server.load_state(last.optimizer_state)
        return server

    def _apply_optimizer(
        self, server: ParameterServer, previous: Array, weights: Array, rate_scale: float
    ) -> None:
        """Adaptive rules cancel any scaling of a gradient, so `rate_scale` scales their update."""
        try:
            server_weights = server.pull()["weights"]
            server.push({"weights": (previous - weights) / rate_scale})
        except TallyboostError:  # overflow: the epoch will be reverted
            weights[...] = math.nan
            return
        updated = previous + rate_scale * (server.pull()["weights"] - server_weights)
        weights[...] = updated * (weights != 0) if self._problem.l1 else updated


def _search_step_size(
    run_trial: Callable[[StepSizes], float], best: StepSizes, name: str
) -> StepSizes:
    """Scale the field `name` of `best` down, or else up, while the trial's loss decreases."""
    for factor in (1 / SEARCH_FACTOR, SEARCH_FACTOR):
        for _ in range(MAX_SEARCH_STEPS):
            sizes = replace(best, **{name: getattr(best, name) * factor})  # type: ignore[arg-type]
            if sizes.newton_step_size > MAX_NEWTON_STEP_SIZE or run_trial(sizes) >= run_trial(best):
                break
            best = sizes
    return best
