"""The page buffers, label checks and page builder that the learners and evaluation share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.labels import encode_labels
from tallyboost.data.schema import FeatureSchema
from tallyboost.devices import Device
from tallyboost.engine.dataset.loader import ColumnPass, ShardLoader
from tallyboost.engine.store.page_store import (
    BUFFER_GROUPS,
    STATE_GROUP,
    Buffers,
    Page,
    RowCosts,
    RowRanges,
)
from tallyboost.metrics.registry import Metric
from tallyboost.model.base import FittedModel
from tallyboost.objectives.base import Objective
from tallyboost.objectives.label_domains import LabelDomain
from tallyboost.objectives.query_groups import RANKING_BYTES_PER_ROW

MAX_POSITIONS = 256  # a position is one byte; later positions share the last bias


class PageBuilder:
    """Encodes `loader`'s shard for `model` with `passes`, into buffers of one entry per row.

    The first pass determines the buffers' dtypes and shapes, except those in `templates`.
    """

    def __init__(
        self,
        loader: ShardLoader,
        model: FittedModel,
        passes: Sequence[ColumnPass],
        templates: Buffers | None = None,
    ) -> None:
        self.loader, self._model, self._passes = loader, model, passes
        empty_block = loader.create_empty_block(passes[0].schema)
        self._templates = passes[0].encode_block(empty_block) | (templates or {})
        self.row_costs = compute_row_costs(self._templates, loader.schema)

    def build_pages(
        self, costs: RowCosts, consumers: Sequence[Objective | Metric]
    ) -> tuple[list[Page], RowRanges]:
        """Return pages charged at `costs` and their rows, if `consumers` accept the labels."""
        result = self.loader.build_pages(self._passes, self._templates, costs)
        check_labels(self.loader, self._model, consumers)
        return result


def build_role_buffers(device: Device, block: Block, model: FittedModel) -> Buffers:
    """Return the labels of `block`, encoded for `model`, and its weights and positions if any."""
    values, shift = block.role_values, model.objective.label_shift
    buffers = {"label": encode_labels(device, values, model.classes, shift)}
    if shift is not None:
        buffers["label_shift"] = values.get("offset", device.xp.zeros(block.row_count)) + shift
    if (weights := block.weights) is not None:
        buffers["weight"] = weights
    if "group_weight" in values:
        buffers["group_weight"] = values["group_weight"]
    if "position" in values:
        buffers["position"] = np.minimum(values["position"], MAX_POSITIONS - 1).astype(np.uint8)
    return buffers


def compute_row_costs(templates: Buffers, schema: FeatureSchema) -> dict[str, int]:
    """Return the bytes per row, by group, of buffers like `templates` and of `schema`'s queries."""
    costs = {STATE_GROUP: RANKING_BYTES_PER_ROW * bool(schema.roles.group)}
    for name, template in templates.items():
        group = name if name in BUFFER_GROUPS else STATE_GROUP
        costs[group] = costs.get(group, 0) + template.itemsize * math.prod(template.shape[:-1])
    return costs


def check_training_labels(loader: ShardLoader, model: FittedModel) -> None:
    """Raise unless `model`'s objective can train on the labels of `loader`. Collective call."""
    check_labels(loader, model, [model.objective])
    column = model.schema.roles.label
    model.objective.check_label_precision(loader.gather_label_statistics(), column)


def check_labels(
    loader: ShardLoader, model: FittedModel, consumers: Sequence[Objective | Metric]
) -> None:
    """Raise unless `loader`'s labels are valid for `model` and all `consumers`. Collective call."""
    column, objective = model.schema.roles.label, model.objective
    statistics = loader.gather_label_statistics()
    labels = statistics.encode_classes(model.classes, column)
    if objective.is_multiclass:
        class_indices = LabelDomain(0, objective.output_count - 1, is_integer=True)
        class_indices.check_labels(labels, column, objective.name)
    if model.schema.roles.offset and objective.is_shift_invariant:
        objective.check_label_precision(statistics, column)
    for consumer in consumers:
        consumer.domain.check_labels(labels, column, consumer.name)
