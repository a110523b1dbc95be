"""Generates an estimator's constructor and docstring from its learner's parameters."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from tallyboost.exceptions import format_suggestion
from tallyboost.params.definitions import PARAM_ALIASES, PARAM_SPECS

EXTRA_PARAM_HELP = {
    "callbacks": "Functions that receive a `Round`, as in `train`.",
    "verbose": "Whether to show progress.",
}
EXCLUDED_PARAMS = ("learner", "sparse", "positive_class")


def add_estimator_params(estimator: Any, learner: str) -> None:
    """Give the class `estimator` an `__init__` with `learner`'s parameters, and document them."""
    help_by_name = {
        name: spec.help
        for name, spec in PARAM_SPECS.items()
        if learner in spec.learners and name not in EXCLUDED_PARAMS
    } | EXTRA_PARAM_HELP
    estimator.__init__ = _build_init(list(help_by_name))
    lines = [f"{name} : optional\n    {text}" for name, text in help_by_name.items()]
    estimator.__doc__ = "\n".join([f"{estimator.__doc__}\n", "Parameters", "----------", *lines])


def _build_init(names: list[str]) -> Callable[..., None]:
    """Return an `__init__` with the keywords `names`. As in `train`, None means the default."""

    def __init__(self: Any, **params: Any) -> None:
        for name in params.keys() - set(names):
            hint = format_suggestion(PARAM_ALIASES.get(name, name), names)
            raise TypeError(f"{type(self).__name__} has no parameter {name!r}.{hint}")
        for name in names:
            setattr(self, name, params.get(name))

    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    signature = Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *keywords])
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__
