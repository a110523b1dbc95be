"""Validates parameter values, and normalizes them so that equal values serialize identically."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from tallyboost.exceptions import TallyboostError, format_suggestion


@dataclass(frozen=True)
class ParameterType:
    """A type of parameter value, with its normalizer and its command-line syntax."""

    description: str
    normalize: Callable[[Any], Any]  # raises TypeError or ValueError for an invalid value
    metavar: str = "NAME"
    parse_text: Callable[[str], Any] = str
    is_list: bool = False


def require_type(types: Any, value: Any) -> Any:
    """Return `value` if it is an instance of `types` other than a bool. Else raise TypeError."""
    if isinstance(value, bool) or not isinstance(value, types):
        raise TypeError
    return value


def to_string(value: Any) -> str:
    return str(require_type(str, value))


def to_integer(value: Any) -> int:
    return int(require_type(numbers.Integral, value))


def to_float(value: Any) -> float:
    return float(require_type(numbers.Real, value))


def to_boolean(value: Any) -> bool:
    """Convert `value`, a bool or the string "true" or "false" in any letter case."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return bool(("false", "true").index(to_string(value).lower()))


def to_tuple[T](normalize: Callable[[Any], T], value: Any) -> tuple[T, ...]:
    """Apply `normalize` to each item of `value`, which is an ordered iterable or a single item."""
    if isinstance(value, set):  # its order would differ between runs
        raise TypeError
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(normalize, value if is_iterable else [value]))


BUILTIN_TYPES = {
    bool: ParameterType("True or False", to_boolean, "true|false"),
    int: ParameterType("an integer", to_integer, "N", int),
    float: ParameterType("a number", to_float, "X", float),
    str: ParameterType("a string", to_string),
}
STRING_LIST = ParameterType("a list of strings", lambda v: to_tuple(to_string, v), is_list=True)


@dataclass(frozen=True)
class Constraint:
    """The valid values of a parameter: a type, and an interval or choices."""

    declared_type: type | ParameterType  # a type must be one of BUILTIN_TYPES
    help: str = ""
    minimum: float = -math.inf
    maximum: float = math.inf
    closed: Literal["both", "left", "neither"] = "both"  # which endpoints are valid
    choices: tuple[str, ...] = ()

    @property
    def parameter_type(self) -> ParameterType:
        declared = self.declared_type
        return BUILTIN_TYPES[declared] if isinstance(declared, type) else declared

    @property
    def range_text(self) -> str:
        lower = f"{'above' if self.closed == 'neither' else 'at least'} {self.minimum:.10g}"
        if self.maximum == math.inf:
            return lower if self.closed == "both" else f"finite and {lower}"
        if self.closed == "both":
            return f"from {self.minimum:.10g} to {self.maximum:.10g}"
        return f"{lower} and below {self.maximum:.10g}"

    def validate(self, name: str, value: Any) -> Any:
        """Return the normalized `value` of the parameter `name`, or raise TallyboostError."""
        try:
            result = self.parameter_type.normalize(value)
        except (TypeError, ValueError, SyntaxError, OverflowError):
            expected = self.parameter_type.description
            raise TallyboostError(f"{name} must be {expected}, not {value!r}.") from None
        if self.choices and isinstance(result, str) and result not in self.choices:
            raise TallyboostError(
                f"{name} must be one of {', '.join(self.choices)}, not {value!r}."
                + format_suggestion(self.resolve_alias(result), self.choices)
            )
        if self.declared_type in (int, float) and not self._contains(result):
            message = f"{name} must be {self.range_text}, not {value}. {self.help}"
            raise TallyboostError(message.strip())
        return result

    def resolve_alias(self, choice: str) -> str:
        """Return the spelling of an invalid `choice` on which to base a suggestion."""
        return choice.lower()

    def make_field(self, default: Any = MISSING) -> Any:
        """Return a dataclass field with this constraint and `default`."""
        return field(default=default, metadata={"constraint": self})

    def _contains(self, number: float) -> bool:
        is_above = number > self.minimum if self.closed == "neither" else number >= self.minimum
        is_below = number <= self.maximum if self.closed == "both" else number < self.maximum
        return is_above and is_below


def get_constraints(cls: Any) -> dict[str, Any]:
    """Return the constraint of each field of the dataclass `cls` that has one, by name."""
    return {entry.name: entry.metadata["constraint"] for entry in fields(cls) if entry.metadata}


@dataclass(frozen=True)
class Validated:
    """A base of dataclasses whose fields, all from `make_field`, are validated on construction."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            if (value := getattr(self, entry.name)) is not entry.default:
                normalized = entry.metadata["constraint"].validate(entry.name, value)
                object.__setattr__(self, entry.name, normalized)
