"""An optimizer for one array. Every change is validated in full before it is committed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError
from tallyboost.optim import serialization
from tallyboost.optim.config import OptimizerConfig, OptimizerSpec
from tallyboost.optim.serialization import OptimizerState
from tallyboost.optim.update_rules import NamedArrays


class Optimizer:
    """Updates `weights`, a float32 or float64 NumPy or CuPy array, in place.

    `config` is a name ("sgd", "adagrad", "adadelta", "adam") or a dict with a "name" and
    parameters. A call that raises TallyboostError has no effect.
    """

    def __init__(self, weights: Array, config: OptimizerSpec) -> None:
        self._config = OptimizerConfig(config)
        self._xp = xp = get_array_module(weights, "The weights")
        if weights.dtype not in (np.float32, np.float64):
            raise TallyboostError(f"The weights must be float32 or float64, not {weights.dtype}.")
        if xp is np and not weights.flags.writeable:
            raise TallyboostError("The weights must be a writable array, to be updated in place.")
        weights = xp.asarray(weights)  # a base-class view, since a subclass may override `*`
        if not xp.isfinite(weights).all():
            raise TallyboostError("The weights contain NaN or infinity.")
        slots = {slot: xp.zeros_like(weights) for slot in self._config.update_rule.slot_names}
        self._arrays = {"weights": weights, **slots}
        self._steps = 0

    @property
    def weights(self) -> Array:
        return self._arrays["weights"]

    @property
    def steps(self) -> int:
        """The number of completed steps."""
        return self._steps

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        return self._config.schedule.compute_rate(self._steps)

    @property
    def config(self) -> dict[str, Any]:
        """The JSON-serializable config, including every default."""
        return self._config.config

    def step(self, gradient: Array) -> None:
        """Update the weights with `gradient`, which is not modified."""
        self._commit(self._compute_step(gradient), self._steps + 1)

    def save(self, path: str | os.PathLike) -> None:
        """Atomically write the weights, accumulators, step count and config to `path`."""
        save_optimizers(path, {"weights": self})

    def restore(self, path: str | os.PathLike) -> None:
        """Load in place the state at `path`, which must have this config, shape and dtype."""
        restore_optimizers(path, {"weights": self})

    def _compute_step(self, gradient: Array) -> NamedArrays:
        xp, weights = self._xp, self.weights
        if (module := get_array_module(gradient, "The gradient")) is not xp:
            raise TallyboostError(
                f"The gradient is a {module.__name__} array, but the weights are {xp.__name__}."
            )
        if gradient.shape != weights.shape:
            raise TallyboostError(
                f"The gradient has shape {gradient.shape}, but the weights have {weights.shape}."
            )
        if gradient.dtype.kind not in "fiu":
            raise TallyboostError(f"The gradient must contain real numbers, not {gradient.dtype}.")
        with np.errstate(all="ignore"):  # overflow is reported below, as an error
            # In C order, so that the rounding of its norm does not depend on its layout.
            gradient = xp.asarray(gradient, weights.dtype, order="C")
            if not xp.isfinite(gradient).all():
                raise TallyboostError(f"The gradient contains NaN or infinity as {weights.dtype}.")
            arrays = self._config.compute_step(self._arrays, gradient, self._steps)
        if not all(xp.isfinite(array).all() for array in arrays.values()):
            raise TallyboostError(
                f"Step {self._steps + 1} would produce NaN or infinity in {weights.dtype}. "
                "Lower learning_rate, or set clip_norm."
            )
        return arrays

    def _get_state(self) -> OptimizerState:
        to_host = np.array if self._xp is np else self._xp.asnumpy
        arrays = {slot: to_host(array) for slot, array in self._arrays.items()}
        return OptimizerState(self.config, self._steps, arrays)

    def _validate_state(self, saved: OptimizerState) -> NamedArrays:
        """Check that `saved` matches this optimizer, and return its arrays on this device."""
        config = self.config
        for key in config | saved.config:
            if saved.config.get(key) != config.get(key):
                raise TallyboostError(
                    f"It was saved with {key}={saved.config.get(key)!r}, not {config.get(key)!r}."
                )
        actual, expected = _describe_arrays(saved.arrays), _describe_arrays(self._arrays)
        if actual != expected:
            raise TallyboostError(f"It was saved with {actual}, not {expected}.")
        return {slot: self._xp.asarray(array) for slot, array in saved.arrays.items()}

    def _commit(self, arrays: NamedArrays, steps: int) -> None:
        for slot, array in arrays.items():
            self._arrays[slot][...] = array
        self._steps = steps


def step_optimizers(optimizers: Mapping[str, Optimizer], gradients: Mapping[str, Array]) -> None:
    """Atomically step each of `optimizers` that has an entry in `gradients`."""
    updates = {}
    for name, gradient in gradients.items():
        with prefix_errors(f"Cannot update {name!r}."):
            updates[name] = optimizers[name]._compute_step(gradient)
    for name, arrays in updates.items():
        optimizers[name]._commit(arrays, optimizers[name].steps + 1)


def save_optimizers(path: str | os.PathLike, optimizers: Mapping[str, Optimizer]) -> None:
    """Atomically write the states of `optimizers` to `path`."""
    serialization.write_optimizer_states(path, get_optimizer_states(optimizers))


def get_optimizer_states(optimizers: Mapping[str, Optimizer]) -> dict[str, OptimizerState]:
    """Return host copies of the states of `optimizers`."""
    return {name: optimizer._get_state() for name, optimizer in optimizers.items()}


def restore_optimizers(path: str | os.PathLike, optimizers: Mapping[str, Optimizer]) -> None:
    """Atomically load the states of `optimizers` from `path`."""
    set_optimizer_states(serialization.read_optimizer_states(path), optimizers, path)


def set_optimizer_states(
    saved: Mapping[str, OptimizerState],
    optimizers: Mapping[str, Optimizer],
    path: str | os.PathLike,
) -> None:
    """Atomically load `saved` into `optimizers`. `path` names the source in error messages."""
    validated = {}
    if saved.keys() != optimizers.keys():
        raise TallyboostError(f"{path} contains the parameters {[*saved]}, not {[*optimizers]}.")
    for name, optimizer in optimizers.items():
        with prefix_errors(f"Cannot restore {name!r} from {path}."):
            validated[name] = optimizer._validate_state(saved[name])
    for name, optimizer in optimizers.items():
        optimizer._commit(validated[name], saved[name].steps)


def get_array_module(array: Array, subject: str) -> ModuleType:
    """Return NumPy or CuPy for `array`. `subject` names it in the error for any other type."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    # If `array` is a CuPy array, CuPy is already imported.
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return cupy
    raise TallyboostError(f"{subject} must be a NumPy or CuPy array, not {type(array).__name__}.")


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of a TallyboostError."""
    try:
        yield
    except TallyboostError as error:
        raise TallyboostError(f"{prefix} {error}") from None


def _describe_arrays(arrays: NamedArrays) -> str:
    return ", ".join(f"{slot} {arrays[slot].dtype}{arrays[slot].shape}" for slot in sorted(arrays))
