"""The linear learner's messages, the client's state that they build, and its checkpoint files."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tallyboost.engine.progress import CheckpointCodec, JsonObject, TrainingProgress
from tallyboost.exceptions import TallyboostError
from tallyboost.model.inspection import compute_model_importances
from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.fields import check_field
from tallyboost.model.serialization.linear import linear_from_json, linear_to_json
from tallyboost.optim.serialization import (
    OptimizerState,
    read_optimizer_states,
    write_optimizer_states,
)

MODEL_SNAPSHOT_KEY = "model"  # stored beside the optimizer's parameter
SOLVER_FIELDS = {  # by stored key
    "loss": "loss",
    "rate": "learning_rate",
    "boldness": "newton_step_size",
    "sound_rate": "sound_learning_rate",
    "ease": "learning_rate_scale",
    "epoch": "epoch",
    "stalls": "stalled_epoch_count",
    "done": "is_finished",
    "sgd_gain": "sgd_improvement",
    "secant_gain": "lbfgs_improvement",
}


@dataclass(frozen=True)
class SolverState:
    """Everything that the next epoch depends on."""

    weights: np.ndarray
    loss: float  # the penalised mean loss of `weights`
    learning_rate: float  # for averaging
    newton_step_size: float
    sound_learning_rate: float  # 0 unless the sound combiner is in use
    learning_rate_scale: float = 1.0  # multiplies the three step sizes above
    epoch: int = 0  # the number of completed epochs
    stalled_epoch_count: int = 0
    is_finished: bool = False
    optimizer_state: dict[str, OptimizerState] | None = None
    lbfgs_history: np.ndarray | None = None  # with the weights in training order
    sgd_improvement: float = 0.0  # the loss reduction of the last epoch of each method
    lbfgs_improvement: float | None = None


class LinearProgress(TrainingProgress[LinearModel, SolverState]):
    initial_model: LinearModel | None = None
    checkpoint_model: LinearModel | None = None  # the initial model that a checkpoint stored
    solver_state: SolverState | None = None

    def get_initial_model(self) -> LinearModel:
        assert self.initial_model is not None
        return self.initial_model

    def apply_setup(self, message: LinearModel) -> None:
        self.initial_model = message

    def apply_update(self, update: SolverState) -> bool:
        self.solver_state = update
        return update.is_finished

    def build_model(self, round_count: int, update: SolverState | None) -> LinearModel:
        model = self.get_initial_model()
        return replace(model, weights=(update or model).weights)

    def update_importances(self, totals: Counter[str], cursor: int) -> int:
        if not (state := self.solver_state) or state.epoch == cursor:
            return cursor
        totals.clear()
        totals.update(compute_model_importances(self.build_model(state.epoch, state)))
        return state.epoch

    def create_codec(self, directory: Path) -> LinearCheckpointCodec:
        return LinearCheckpointCodec(self, directory)


class LinearCheckpointCodec(CheckpointCodec[SolverState]):
    """Stores each epoch in a file. Weights are large, so only the last and the best remain."""

    round_count_parameter = "epochs"

    def __init__(self, progress: LinearProgress, directory: Path) -> None:
        self._progress, self._directory = progress, directory
        self._epochs: set[int] = set()  # written or logged, so that no user file is removed

    def encode_setup(self) -> JsonObject:
        return {"model": linear_to_json(self._progress.get_initial_model())}

    def restore_setup(self, document: JsonObject) -> None:
        progress = self._progress
        progress.initial_model = progress.checkpoint_model = linear_from_json(document["model"])

    def encode_round(self, update: SolverState, scores: JsonObject) -> JsonObject:
        scalars = {key: getattr(update, name) for key, name in SOLVER_FIELDS.items()}
        arrays = {"weights": update.weights}
        arrays |= {} if update.lbfgs_history is None else {"trail": update.lbfgs_history}
        states = {MODEL_SNAPSHOT_KEY: OptimizerState(scalars, update.epoch, arrays)}
        states |= update.optimizer_state or {}
        write_optimizer_states(self._get_path(update.epoch), states)
        self._epochs.add(update.epoch)
        checksum = zlib.crc32(update.weights.tobytes())
        return {"scores": scores, "epoch": update.epoch, "check": checksum}

    def decode_update(self, entry: JsonObject, is_last: bool) -> SolverState | None:
        self._epochs.add(entry["epoch"])
        if not (path := self._get_path(entry["epoch"])).exists() and not is_last:
            return None
        states = read_optimizer_states(path)
        snapshot = states.pop(MODEL_SNAPSHOT_KEY)
        weights, history = snapshot.arrays["weights"], snapshot.arrays.get("trail")
        check_field(zlib.crc32(weights.tobytes()) == entry["check"], "checksum")
        fields = {SOLVER_FIELDS[key]: value for key, value in snapshot.config.items()}
        return SolverState(weights, optimizer_state=states or None, lbfgs_history=history, **fields)

    def check_directory(self) -> None:
        for path in self._directory.glob("epoch-*.npz"):
            if re.fullmatch(r"epoch-[1-9][0-9]*", path.stem):
                raise TallyboostError(
                    f"The checkpoint would replace {path}. Set checkpoint to another directory."
                )

    def prune_rounds(self, retained: set[int], sync_log: Callable[[], None]) -> None:
        sync_log()
        for epoch in self._epochs - retained:
            self._get_path(epoch).unlink(missing_ok=True)
        self._epochs &= retained

    def _get_path(self, epoch: int) -> Path:
        return self._directory / f"epoch-{epoch:d}.npz"
