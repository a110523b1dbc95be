"""Predicts with a tree ensemble, adding leaf values in the same order as training."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.keys import get_missing_key, host_floats_to_keys, keys_to_values
from tallyboost.data.schema import get_key_dtype
from tallyboost.data.text_parsing import MAX_EXACT_INTEGER
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.model.base import FittedModel
from tallyboost.model.linear import LinearModel
from tallyboost.model.tree import TreeEnsemble
from tallyboost.predictor.base import BasePredictor, MatrixPredictor
from tallyboost.predictor.linear import LinearPredictor
from tallyboost.predictor.node_tables import TREES_PER_GROUP, PackedEnsemble, widen_keys
from tallyboost.predictor.shap import TreeExplainer
from tallyboost.predictor.traversal import TreeTraverser
from tallyboost.sketch.category_encoding import CategoryEncoder

FLOAT32_OVERFLOW = 2.0**128  # the value after float32's maximum, if the exponent were unbounded


class TreePredictor(BasePredictor):
    """A tree ensemble on a device."""

    def __init__(self, device: Device, ensemble: TreeEnsemble) -> None:
        super().__init__(device, ensemble)
        self._ensemble, schema = ensemble, ensemble.schema
        self._nodes = PackedEnsemble(ensemble, is_vectorized=not device.is_simt)
        self._traverser = TreeTraverser(device, self._nodes)
        self._encoder = CategoryEncoder(device, schema.categorical_features, ensemble.encodings)
        self._base_margins = device.xp.asarray(ensemble.base_margins, np.float32)[:, None]

    def predict_margins(self, block: Block, folds: Array | None = None) -> Array:
        margins = self._initialize_margins(block)
        self._traverser.traverse(self._gather_keys(block, folds), margins)
        return margins

    def _compute_output(self, block: Block, output: str) -> Array:
        if output not in ("leaf", "contributions"):
            return super()._compute_output(block, output)
        margins = self._initialize_margins(block)
        return self._predict_matrix(self._gather_keys(block, None), margins, output)

    def create_matrix_predictor(self, dtype: str) -> MatrixPredictor | None:
        if set(self._ensemble.schema.dtypes) == {dtype}:
            return self._predict_floats
        ensemble = cast_thresholds(self._ensemble, dtype)
        return TreePredictor(self.device, ensemble)._predict_floats if ensemble else None

    def _initialize_margins(self, block: Block) -> Array:
        """Return float32 (outputs, rows): the margins of `block` before the first tree."""
        offsets = self._ensemble.objective.get_margin_offsets(block.role_values)
        if offsets is None:
            offsets = self.device.xp.zeros(block.row_count, "f4")
        return offsets + self._base_margins

    def _predict_floats(self, matrix: Array, output: str) -> Array:
        margins = self.device.xp.empty((len(self._base_margins), len(matrix)), np.float32)
        margins[...] = self._base_margins
        return self._add_label_shift(self._predict_matrix(matrix, margins, output), output, {})

    def _predict_matrix(self, matrix: Array, margins: Array, output: str) -> Array:
        xp, nodes = self.device.xp, self._nodes
        if output == "contributions":
            result = self._explainer.compute_contributions(matrix, margins)
            return result[:, 0] if len(margins) == 1 else result
        if output == "leaf":
            leaves = xp.empty((TREES_PER_GROUP * len(nodes.groups), len(matrix)), np.int32)
            self._traverser.traverse(matrix, leaves)
            roots = xp.asarray(nodes.roots, np.int32)[:, None]
            return xp.ascontiguousarray((leaves[xp.asarray(nodes.tree_slots)] - roots).T)
        self._traverser.traverse(matrix, margins)
        return self._transform_margins(margins, output)

    @functools.cached_property
    def _explainer(self) -> TreeExplainer:
        return TreeExplainer(self.device, self._ensemble, self._nodes)

    def _gather_keys(self, block: Block, folds: Array | None) -> Array:
        """Return the (rows, encoded features) keys of `block`, all of one dtype."""
        xp, parts = self.device.xp, list(block.keys)
        if self._ensemble.encodings:
            codes = self._encoder.encode_categories(block.category_keys, folds)
            parts.append(xp.where(codes, codes, np.int32(get_missing_key(np.int32))))
        if any(part.dtype == np.int64 for part in parts):
            parts = [part if part.dtype == np.int64 else widen_keys(part) for part in parts]
        return (parts[0] if len(parts) == 1 else xp.concatenate(parts)).T


def create_predictor(fitted: FittedModel, device: Device) -> BasePredictor:
    """Return the predictor for `fitted` on `device`."""
    if isinstance(fitted, LinearModel):
        return LinearPredictor(device, fitted)
    assert isinstance(fitted, TreeEnsemble)
    return TreePredictor(device, fitted)


def cast_thresholds(ensemble: TreeEnsemble, dtype: str) -> TreeEnsemble | None:
    """Return an equivalent of the numeric `ensemble` for inputs of the float `dtype`.

    It reads a float matrix without conversion. Returns None if `ensemble` splits on integers that
    float64 cannot distinguish.
    """
    dtypes = ensemble.schema.numeric_dtypes[ensemble.concat_field("feature")]
    is_split = ensemble.concat_field("left") > 0
    keys = ensemble.concat_field("threshold")
    has_threshold = is_split & (
        keys != np.where(dtypes == "float32", *map(get_missing_key, ("i4", "i8")))
    )
    values = np.zeros(len(keys))
    with np.errstate(over="ignore"):
        for source_dtype in set(ensemble.schema.dtypes):
            mask = has_threshold & (dtypes == source_dtype)
            values[mask] = _compute_float64_thresholds(keys[mask], source_dtype)
            if "int" in source_dtype and (np.abs(values[mask]) >= MAX_EXACT_INTEGER).any():
                return None
        floats = values.astype(dtype)
        floats = np.where(floats < values, np.nextafter(floats, np.inf), floats)
    missing_key = get_missing_key(get_key_dtype(dtype))
    keys = np.where(has_threshold, host_floats_to_keys(floats).astype(np.int64), missing_key)
    parts = np.split(
        keys * is_split, np.cumsum([len(tree.left) for tree in ensemble.trees], dtype=int)
    )
    trees = [
        replace(tree, threshold=part) for tree, part in zip(ensemble.trees, parts, strict=False)
    ]
    schema = replace(ensemble.schema, dtypes=(dtype,) * len(ensemble.schema.dtypes))
    return replace(ensemble, schema=schema, trees=trees)


def _compute_float64_thresholds(keys: np.ndarray, dtype: str) -> np.ndarray:
    """Return, for each of `keys`, the minimum float64 that goes right once cast to `dtype`."""
    values = keys_to_values(keys, dtype)
    if dtype != "float32":
        return values
    pair = np.array([np.nextafter(values, -np.inf), values], np.float64)
    midpoint = pair.clip(-FLOAT32_OVERFLOW, FLOAT32_OVERFLOW).mean(axis=0)
    minimum = np.where(
        midpoint.astype(np.float32) < values, np.nextafter(midpoint, np.inf), midpoint
    )
    return np.where(values == -np.inf, values, minimum)
