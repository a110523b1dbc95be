"""Update rules, following PyTorch's conventions.

They use only operators, so one implementation serves NumPy and CuPy. They modify no argument, so a
step can be rejected after it is computed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError
from tallyboost.optim.parsing import POSITIVE_FLOAT, UNIT_FRACTION
from tallyboost.validation import Constraint, Validated

NamedArrays = dict[str, Array]


@dataclass(frozen=True)
class UpdateRule(Validated, ABC):
    name: ClassVar[str]
    default_learning_rate: ClassVar[float]

    @property
    @abstractmethod
    def slot_names(self) -> tuple[str, ...]:
        """The names of the accumulators, which are shaped like the weights and start at 0."""

    @abstractmethod
    def compute_update(
        self, gradient: Array, state: NamedArrays, step: int
    ) -> tuple[Array, NamedArrays]:
        """Return the update for `gradient` at a learning rate of 1, and the new accumulators.

        `state` contains the current accumulators. `step` counts from 1.
        """


@dataclass(frozen=True)
class Sgd(UpdateRule):
    name = "sgd"
    default_learning_rate = 1e-3
    momentum: float = UNIT_FRACTION.make_field(0.0)
    nesterov: bool = Constraint(bool).make_field(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise TallyboostError("nesterov=True requires momentum above 0.")

    @property
    def slot_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def compute_update(
        self, gradient: Array, state: NamedArrays, step: int
    ) -> tuple[Array, NamedArrays]:
        if not self.momentum:
            return gradient, {}
        # The velocity excludes the learning rate, so that a schedule takes effect immediately.
        velocity = self.momentum * state["velocity"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return direction, {"velocity": velocity}


@dataclass(frozen=True)
class Adagrad(UpdateRule):
    name = "adagrad"
    default_learning_rate = 1e-2
    slot_names = ("squares",)
    epsilon: float = POSITIVE_FLOAT.make_field(1e-10)

    def compute_update(
        self, gradient: Array, state: NamedArrays, step: int
    ) -> tuple[Array, NamedArrays]:
        squares = state["squares"] + gradient * gradient
        return gradient / (squares**0.5 + self.epsilon), {"squares": squares}


@dataclass(frozen=True)
class Adadelta(UpdateRule):
    name = "adadelta"
    default_learning_rate = 1.0
    slot_names = ("squares", "moves")
    rho: float = UNIT_FRACTION.make_field(0.9)
    epsilon: float = POSITIVE_FLOAT.make_field(1e-6)

    def compute_update(
        self, gradient: Array, state: NamedArrays, step: int
    ) -> tuple[Array, NamedArrays]:
        squares = _update_average(state["squares"], gradient * gradient, self.rho)
        update = gradient * (state["moves"] + self.epsilon) ** 0.5 / (squares + self.epsilon) ** 0.5
        update_squares = _update_average(state["moves"], update * update, self.rho)
        return update, {"squares": squares, "moves": update_squares}


@dataclass(frozen=True)
class Adam(UpdateRule):
    name = "adam"
    default_learning_rate = 1e-3
    slot_names = ("mean", "squares")
    beta1: float = UNIT_FRACTION.make_field(0.9)
    beta2: float = UNIT_FRACTION.make_field(0.999)
    epsilon: float = POSITIVE_FLOAT.make_field(1e-8)

    def compute_update(
        self, gradient: Array, state: NamedArrays, step: int
    ) -> tuple[Array, NamedArrays]:
        mean = _update_average(state["mean"], gradient, self.beta1)
        squares = _update_average(state["squares"], gradient * gradient, self.beta2)
        # Both averages start at 0; dividing by their total weight corrects that bias.
        scale = squares**0.5 / (1 - self.beta2**step) ** 0.5 + self.epsilon
        return mean / (1 - self.beta1**step) / scale, {"mean": mean, "squares": squares}


def _update_average(average: Array, value: Array, decay: float) -> Array:
    return decay * average + (1 - decay) * value


UPDATE_RULES: dict[str, type] = {rule.name: rule for rule in (Sgd, Adagrad, Adadelta, Adam)}
