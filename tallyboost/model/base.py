"""The interface that the models of all learners share."""

from __future__ import annotations

from typing import Protocol

from tallyboost.data.categories import Category
from tallyboost.data.schema import FeatureSchema
from tallyboost.objectives.base import Objective


class FittedModel(Protocol):
    """All the data that a prediction depends on."""

    @property
    def schema(self) -> FeatureSchema: ...
    @property
    def read_schema(self) -> FeatureSchema: ...
    @property
    def input_schema(self) -> FeatureSchema: ...
    @property
    def objective(self) -> Objective: ...
    @property
    def classes(self) -> tuple[Category, ...] | None: ...
