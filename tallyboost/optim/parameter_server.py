"""Named parameters guarded by one lock, for use from threads or as a Dask actor."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping

from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.optim.config import OptimizerSpec
from tallyboost.optim.optimizer import (
    Optimizer,
    get_array_module,
    get_optimizer_states,
    restore_optimizers,
    save_optimizers,
    set_optimizer_states,
    step_optimizers,
)
from tallyboost.optim.serialization import OptimizerState


class ParameterServer:
    """Each call is atomic, and no array is shared with the caller."""

    def __init__(self) -> None:
        self._optimizers: dict[str, Optimizer] = {}
        self._lock = threading.Lock()

    def add(self, name: str, weights: Array, config: OptimizerSpec) -> None:
        """Register a copy of `weights`, on the same device, as `name` with optimizer `config`."""
        if not isinstance(name, str):
            raise TallyboostError(f"A parameter's name must be a string, not {name!r}.")
        optimizer = Optimizer(get_array_module(weights, "The weights").array(weights), config)
        with self._lock:
            if name in self._optimizers:
                raise TallyboostError(f"There is already a parameter {name!r}.")
            self._optimizers[name] = optimizer

    def push(self, gradients: Mapping[str, Array]) -> None:
        """Apply one step to each parameter named in `gradients`."""
        if not isinstance(gradients, Mapping):
            raise TallyboostError(
                f"push takes a dict of gradients by name, not {type(gradients).__name__}."
            )
        with self._lock:
            step_optimizers({name: self._get_optimizer(name) for name in gradients}, gradients)

    def pull(self, *names: str) -> dict[str, Array]:
        """Return a consistent snapshot of the weights in `names`, or of all weights."""
        with self._lock:
            return {
                name: self._get_optimizer(name).weights.copy() for name in names or self._optimizers
            }

    def steps(self) -> dict[str, int]:
        """Return each parameter's number of completed steps."""
        with self._lock:
            return {name: optimizer.steps for name, optimizer in self._optimizers.items()}

    def checkpoint(self, path: str | os.PathLike) -> None:
        """Atomically write every parameter and its optimizer's state to `path`."""
        # Held while writing, so that an older checkpoint never replaces a newer one.
        with self._lock:
            save_optimizers(path, self._optimizers)

    def restore(self, path: str | os.PathLike) -> None:
        """Load the checkpoint at `path`, which must match in names, configs, shapes and dtypes."""
        with self._lock:
            restore_optimizers(path, self._optimizers)

    def state(self) -> dict[str, OptimizerState]:
        """Return host copies of the state that `checkpoint` would write."""
        with self._lock:
            return get_optimizer_states(self._optimizers)

    def load_state(self, state: Mapping[str, OptimizerState]) -> None:
        """Load `state`, with the same requirements as `restore`."""
        with self._lock:
            set_optimizer_states(state, self._optimizers, "the state")

    def _get_optimizer(self, name: str) -> Optimizer:
        if not isinstance(name, str) or name not in self._optimizers:
            raise TallyboostError(
                f"There is no parameter {name!r}." + format_suggestion(name, self._optimizers)
            )
        return self._optimizers[name]
