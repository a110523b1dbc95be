"""The scikit-learn estimators. No other package of tallyboost imports scikit-learn."""

from tallyboost.estimators.models import (
    BoostedClassifier,
    BoostedRanker,
    BoostedRegressor,
    SymSGDClassifier,
    SymSGDRegressor,
)

__all__ = [
    "BoostedClassifier",
    "BoostedRanker",
    "BoostedRegressor",
    "SymSGDClassifier",
    "SymSGDRegressor",
]
