"""Boosted trees, rankers and linear models from Parquet on Dask, on GPUs and CPUs."""

import importlib
from typing import Any

from tallyboost import optim, sketch
from tallyboost.core import Model, load
from tallyboost.engine.coordinator import Round
from tallyboost.exceptions import TallyboostError
from tallyboost.training import train

__version__ = "0.5.0"
__all__ = ["Model", "Round", "TallyboostError", "load", "optim", "sketch", "train"]
_ESTIMATOR_NAMES = (
    "BoostedClassifier",
    "BoostedRanker",
    "BoostedRegressor",
    "SymSGDClassifier",
    "SymSGDRegressor",
)


def __getattr__(name: str) -> Any:
    """Import the estimator `name` on first use, since only estimators require scikit-learn."""
    if name not in _ESTIMATOR_NAMES:
        raise AttributeError(f"module 'tallyboost' has no attribute {name!r}")
    return getattr(importlib.import_module("tallyboost.estimators"), name)
