"""The tree learner's messages, the client's state that they build, and its checkpoint fields."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tallyboost.engine.dataset.pages import MAX_POSITIONS
from tallyboost.engine.progress import CheckpointCodec, JsonObject, TrainingProgress
from tallyboost.model.inspection import compute_model_importances
from tallyboost.model.serialization.document import TrainingRecord
from tallyboost.model.serialization.ensemble import ensemble_from_json, ensemble_to_json
from tallyboost.model.serialization.fields import array_from_base64, array_to_base64, check_field
from tallyboost.model.serialization.tree import get_encoded_dtypes, tree_from_json, tree_to_json
from tallyboost.model.tree import Tree, TreeEnsemble
from tallyboost.sketch.binning import BinMapper
from tallyboost.sketch.category_encoding import FOLD_COUNT, CategoryEncoding


@dataclass(frozen=True)
class TreeSetup:
    """The result of the first pass over the training data."""

    ensemble: TreeEnsemble  # has only init_model's trees; without one, no base margins yet
    binning: BinMapper
    positive_fraction: float  # of the rows


@dataclass(frozen=True)
class BaseMargins:
    """Completes a `TreeSetup` once the rows are binned."""

    values: tuple[float, ...]  # by output


@dataclass(frozen=True)
class TreeUpdate:
    trees: list[Tree]  # by output
    position_bias: np.ndarray | None


class TreeProgress(TrainingProgress[TreeEnsemble, TreeUpdate]):
    def __init__(self, init_model: TreeEnsemble | None, init_record: TrainingRecord | None) -> None:
        super().__init__(init_model, init_record)
        self.setup: TreeSetup | None = None
        self.trees: list[Tree] = []  # excluding those of init_model
        bias = init_record.position_bias if init_record else None
        self.position_bias = np.array(bias[:MAX_POSITIONS], np.float32) if bias else None

    def get_setup(self) -> TreeSetup:
        """Return `setup`, which must have been received."""
        assert self.setup is not None
        return self.setup

    def get_initial_model(self) -> TreeEnsemble:
        return self.get_setup().ensemble

    def apply_setup(self, message: TreeSetup | BaseMargins) -> None:
        if isinstance(message, BaseMargins):
            ensemble = replace(self.get_initial_model(), base_margins=message.values)
            message = replace(self.get_setup(), ensemble=ensemble)
        self.setup = message

    def apply_update(self, update: TreeUpdate) -> bool:
        self.trees += update.trees
        self.position_bias = update.position_bias
        return False

    def build_model(self, round_count: int, update: TreeUpdate | None) -> TreeEnsemble:
        ensemble = self.get_initial_model()
        trees = ensemble.trees + self.trees[: round_count * ensemble.objective.output_count]
        encodings = tuple(  # without the fields that only training uses
            CategoryEncoding(
                e.column, e.keys, e.categories, e.target_bins, unseen_bins=e.unseen_bins
            )
            for e in ensemble.encodings
        )
        return replace(ensemble, trees=trees, encodings=encodings)

    def update_importances(self, totals: Counter[str], cursor: int) -> int:
        if new_trees := self.trees[cursor:]:
            ensemble = replace(self.get_initial_model(), trees=new_trees)
            totals.update(compute_model_importances(ensemble))
        return cursor + len(new_trees)

    def create_codec(self, directory: Path) -> TreeCheckpointCodec:
        return TreeCheckpointCodec(self)

    def can_reuse_pages(self) -> bool:
        return self.setup is not None

    def get_position_bias(self, update: TreeUpdate | None) -> list[float] | None:
        bias = update.position_bias if update else self.position_bias
        return None if bias is None else np.trim_zeros(bias, "b").tolist()


class TreeCheckpointCodec(CheckpointCodec[TreeUpdate]):
    """Stores each round's trees in its log entry."""

    round_count_parameter = "n_estimators"

    def __init__(self, progress: TreeProgress) -> None:
        self._progress = progress

    def encode_setup(self) -> JsonObject:
        setup = self._progress.get_setup()
        cuts, encodings = setup.binning.cuts, setup.binning.encodings
        return {
            "forest": ensemble_to_json(setup.ensemble),
            "cuts": [cuts.shape[1], array_to_base64(cuts)],
            "held_out": [array_to_base64(encoding.out_of_fold_bins) for encoding in encodings],
            "mask_fractions": [encoding.mask_fraction for encoding in encodings],
            "positive_share": setup.positive_fraction,
        }

    def restore_setup(self, document: JsonObject) -> None:
        ensemble, encodings = ensemble_from_json(document["forest"]), []
        (cut_count, cut_text), bin_texts = document["cuts"], document["held_out"]
        fractions = document.get("mask_fractions", [0.0] * len(bin_texts))
        for encoding, text, fraction in zip(ensemble.encodings, bin_texts, fractions, strict=False):
            shape = len(encoding.target_bins), FOLD_COUNT, len(encoding.keys)
            bins = array_from_base64(text, "u1").reshape(shape)
            encodings += [replace(encoding, out_of_fold_bins=bins, mask_fraction=float(fraction))]
        ensemble = replace(ensemble, encodings=(*encodings, *ensemble.encodings[len(encodings) :]))
        schema = ensemble.schema
        cuts = array_from_base64(cut_text, "<i8").reshape(len(schema.numeric_features), cut_count)
        binning = BinMapper(schema, cuts, tuple(encodings))
        self._progress.apply_setup(TreeSetup(ensemble, binning, document["positive_share"]))

    def encode_round(self, update: TreeUpdate, scores: JsonObject) -> JsonObject:
        dtypes, bias = get_encoded_dtypes(self._progress.get_initial_model()), update.position_bias
        return {
            "trees": [tree_to_json(tree, dtypes) for tree in update.trees],
            "scores": scores,
            "position_bias": None if bias is None else array_to_base64(bias),
        }

    def decode_update(self, entry: JsonObject, is_last: bool) -> TreeUpdate:
        dtypes = get_encoded_dtypes(ensemble := self._progress.get_initial_model())
        trees = [tree_from_json(tree, dtypes) for tree in entry["trees"]]
        check_field(len(trees) == ensemble.objective.output_count, "count of trees")
        bias = entry["position_bias"] and array_from_base64(entry["position_bias"], "<f4")
        return TreeUpdate(trees, bias)
