"""Reads and validates the columns that are not features: label, weights, offset and position."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tallyboost.data.block import combine_weights
from tallyboost.data.categories import hash_column
from tallyboost.data.column_batch import ColumnBatch, RowOrigin
from tallyboost.data.labels import LabelStatistics, keys_to_labels
from tallyboost.data.schema import ColumnRoles
from tallyboost.data.values import MISSING_KEY, cast_column, cast_values, compute_value_ids
from tallyboost.devices.base import Device, as_host_array
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError

NUMERIC_ROLES = {
    "label": "float64",  # until the classes are known, since float32 merges large integers
    "weight": "float32",
    "group_weight": "float32",
    "offset": "float64",  # it may be as large as an uncentered label
    "position": "float32",
}
FLOAT32_MAX = float(np.finfo(np.float32).max)


class RoleValues:
    """The `roles` columns of `batch`, on `device`. Errors name the row's fragment in `origin`.

    `by_role` maps each role to its values. `active_mask` is a host mask of the rows whose weight is
    above 0, or None if all are. The other rows may have any label, offset or position, and are
    excluded from `label_statistics`, which counts classes only if `count_classes`.
    """

    def __init__(
        self,
        device: Device,
        roles: ColumnRoles,
        batch: ColumnBatch,
        origin: RowOrigin,
        count_classes: bool,
    ) -> None:
        self._device, self._roles, self._batch, self._origin = device, roles, batch, origin
        self.by_role: dict[str, Array] = {}
        self.active_mask: np.ndarray | None = None
        self.label_statistics: LabelStatistics | None = None
        self._read_numbers("weight", "group_weight")
        weights = combine_weights(self.by_role)
        if weights is not None and not weights.all():
            self.active_mask = as_host_array(weights > 0)
        self._read_numbers("offset", "position")
        if roles.label:
            is_text = batch.is_text_column(roles.label)
            labels = self._read_text(roles.label) if is_text else self._read_labels(count_classes)
            max_weight = 1.0 if weights is None else float(weights.max())
            self.label_statistics = replace(labels, max_weight=max_weight)

    def _read_numbers(self, *roles: str) -> None:
        for role in roles:
            if name := getattr(self._roles, role):
                self.by_role[role] = self._device.to_device(self._read_column(name, role))

    def _read_column(self, name: str, role: str) -> Array:
        """On the device that has the column. Invalid values of inactive rows become 0."""
        if matrices := self._batch.get_matrices([name]):
            values = cast_values(matrices[0].values, matrices[0].null_mask, NUMERIC_ROLES[role])[0]
        else:
            values = cast_column(self._batch[name], NUMERIC_ROLES[role])
        cause = f"a {role} that is null, infinite or beyond float32"
        values = self._reject_invalid(values, ~(abs(values) <= FLOAT32_MAX), name, cause)
        if role not in ("label", "offset") and (minimum := float(values.min())) < 0:
            cause = f"a negative {role}, {minimum:g}"
            values = self._reject_invalid(values, values < 0, name, cause)
        if role == "position":
            cause = "a position that is not an integer"
            values = self._reject_invalid(values, values != np.floor(values), name, cause)
        return values

    def _read_labels(self, count_classes: bool) -> LabelStatistics:
        self._read_numbers("label")
        rows = slice(None) if self.active_mask is None else self._device.to_device(self.active_mask)
        if not len(labels := self.by_role["label"][rows]):
            return LabelStatistics()
        statistics = LabelStatistics.from_numbers(labels, self._get_active_origin(), count_classes)
        if "offset" not in self.by_role:
            return statistics
        residuals = labels - self.by_role["offset"][rows]
        return replace(statistics, residual_range=(float(residuals.min()), float(residuals.max())))

    def _read_text(self, name: str) -> LabelStatistics:
        keys, _ = hash_column(column := self._batch[name])
        keys = self._reject_invalid(keys, keys == MISSING_KEY, name, "a label that is null")
        self.by_role["label"] = self._device.to_device(keys_to_labels(keys))
        labels = compute_value_ids(column)
        if self.active_mask is not None:
            labels = labels.filter(pa.array(self.active_mask))
        return LabelStatistics.from_text(labels, self._get_active_origin())

    def _get_active_origin(self) -> RowOrigin:
        """The origin of the active rows, indexed among themselves."""
        if self.active_mask is None or not self._origin.has_multiple:
            return self._origin
        end_offsets = np.searchsorted(np.flatnonzero(self.active_mask), self._origin.end_offsets)
        return RowOrigin(self._origin.names, end_offsets)

    def _reject_invalid(self, values: Array, invalid: Array, name: str, cause: str) -> Array:
        """Raise if an active row is `invalid`; return `values` with 0 in the other invalid rows."""
        if not invalid.any():
            return values
        rejected = as_host_array(invalid)
        if self.active_mask is not None:
            rejected = rejected & self.active_mask
        if rejected.any():
            source = self._origin.find_name(rejected)
            raise TallyboostError(f"Column {name!r} of {source} has {cause}.")
        return np.where(invalid, values.dtype.type(0), values)
