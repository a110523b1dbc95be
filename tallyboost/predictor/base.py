"""The base class of predictors, which converts margins to values and classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from tallyboost.data.block import Block
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.model.base import FittedModel

OUTPUT_TYPES = ("value", "margin", "class", "leaf", "contributions")
MatrixPredictor = Callable[[Array, str], Array]  # (C- or F-ordered matrix, output) -> result


class BasePredictor(ABC):
    """The model `fitted` on `device`. Thread-safe."""

    def __init__(self, device: Device, fitted: FittedModel) -> None:
        self.device, self.fitted = device, fitted

    @abstractmethod
    def predict_margins(self, block: Block, folds: Array | None = None) -> Array:
        """Return float32 (outputs, rows) margins for `block`. Training rows pass their `folds`."""

    def predict(self, block: Block, output: str) -> Array:
        """Return `output` for each row of `block`. Text classes are returned in host memory."""
        return self._add_label_shift(self._compute_output(block, output), output, block.role_values)

    def _compute_output(self, block: Block, output: str) -> Array:
        return self._transform_margins(self.predict_margins(block), output)

    def _add_label_shift(
        self, result: Array, output: str, role_values: Mapping[str, Array]
    ) -> Array:
        """Add the label shift and any offsets in `role_values` to `result`, in float64."""
        if (shift := self.fitted.objective.label_shift) is None or output == "leaf":
            return result
        result = result.astype(np.float64)
        totals = result[:, -1] if output == "contributions" else result
        totals += role_values.get("offset", 0.0) + shift
        return result

    def create_matrix_predictor(self, dtype: str) -> MatrixPredictor | None:
        """Return a fast path for matrices of `dtype` "float32" or "float64", or None."""
        return None

    def _transform_margins(self, margins: Array, output: str) -> Array:
        device, classes = self.device, self.fitted.classes
        if output == "class":
            assert classes is not None
            indices = margins.argmax(axis=0) if len(margins) > 1 else (margins[0] > 0).view(np.int8)
            if isinstance(classes[0], str):
                return np.array(classes, object)[device.to_host(indices)]
            return device.xp.asarray(classes)[indices]
        if output == "value":
            self.fitted.objective.transform_margins(device, margins)
        return margins[0] if len(margins) == 1 else device.xp.ascontiguousarray(margins.T)
