"""The client-side state of a learner, and its checkpoint encoding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.document import TrainingRecord
from tallyboost.model.tree import TreeEnsemble

JsonObject = dict[str, Any]


class TrainingProgress[Model: TreeEnsemble | LinearModel, Update](ABC):
    """Everything that a learner has sent to the client. A new attempt resumes from a copy.

    `init_model` and `init_record` belong to the model that the job continues, if any.
    """

    def __init__(self, init_model: Model | None, init_record: TrainingRecord | None) -> None:
        self.init_model: Model | None = init_model
        self.init_hessian_scale = init_record.hessian_scale if init_record else None

    @abstractmethod
    def get_initial_model(self) -> Model:
        """Return the model before the first round. Requires a prior `apply_setup`."""

    @abstractmethod
    def apply_setup(self, message: Any) -> None:
        """Record a `message` that the learner sent before `DataLoaded`."""

    @abstractmethod
    def apply_update(self, update: Update) -> bool:
        """Record one round's `update`, and return whether training has converged."""

    @abstractmethod
    def build_model(self, round_count: int, update: Update | None) -> Model:
        """Return the model after `round_count` rounds, the last of which sent `update`."""

    @abstractmethod
    def update_importances(self, totals: Counter[str], cursor: int) -> int:
        """Update the feature importances in `totals`. `cursor` is the last call's result, or 0."""

    @abstractmethod
    def create_codec(self, directory: Path) -> CheckpointCodec[Update]:
        """Return the codec that saves and restores this object in the checkpoint `directory`."""

    def can_reuse_pages(self) -> bool:
        """Return whether a new attempt can use the pages of the last one."""
        return False

    def get_position_bias(self, update: Update | None) -> list[float] | None:
        """Return the position bias after the round that sent `update`, if the learner has one."""
        return None


class CheckpointCodec[Update](ABC):
    """Converts the learner-specific fields of a checkpoint. See docs/model-format.md."""

    round_count_parameter: str  # which a resumed job may change

    @abstractmethod
    def encode_setup(self) -> JsonObject:
        """Return the progress's fields of start.json."""

    @abstractmethod
    def restore_setup(self, document: JsonObject) -> None:
        """Apply the start.json `document` to the progress."""

    @abstractmethod
    def encode_round(self, update: Update, scores: JsonObject) -> JsonObject:
        """Return the log entry of `update` and the encoded `scores`, writing any other files."""

    @abstractmethod
    def decode_update(self, entry: JsonObject, is_last: bool) -> Update | None:
        """Return the update of `entry`. Unless it `is_last`, it may have been pruned: then None."""

    def check_directory(self) -> None:  # noqa: B027
        """Raise if a new checkpoint would overwrite a file."""

    def prune_rounds(self, retained: set[int], sync_log: Callable[[], None]) -> None:  # noqa: B027
        """Remove the files of round numbers other than `retained`, after calling `sync_log`."""
