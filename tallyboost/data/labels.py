"""Statistics of a dataset's labels, accumulated during reading, and the encoding of classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.categories import Category, hash_categories, to_categories
from tallyboost.data.column_batch import RowOrigin
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.exceptions import TallyboostError

MAX_CLASSES = 1000
LabelOccurrence = tuple[float, str]  # a label, and a source that contains it
ClassCounts = Mapping[Any, tuple[int, str]]  # by label: its row count and a source that contains it


def keys_to_labels(keys: np.ndarray) -> np.ndarray:
    """Return the float64 placeholders for text labels with `keys`, until the classes are known."""
    return (keys >> 11).astype(np.float64)


@dataclass(frozen=True)
class LabelStatistics:
    """The range and classes of a set of labels, with the sources for error messages."""

    minimum: LabelOccurrence = (np.inf, "")
    maximum: LabelOccurrence = (-np.inf, "")
    non_integer: LabelOccurrence | None = None
    # None if there are over MAX_CLASSES distinct labels, or fractional ones.
    class_counts: ClassCounts | None = field(default_factory=dict)
    text_source: str | None = None  # a source whose labels are text
    max_weight: float = 0.0
    residual_range: tuple[float, float] = (np.inf, -np.inf)  # of label - offset

    @staticmethod
    def from_numbers(labels: Array, origin: RowOrigin, count_classes: bool) -> LabelStatistics:
        """Summarize numeric `labels` from `origin`, with `class_counts` if `count_classes`."""

        def locate_label(value: Array) -> LabelOccurrence:
            name = origin.find_name(labels == value) if origin.has_multiple else origin.get_name(0)
            return float(value), name

        is_fraction = labels != np.floor(labels)
        fraction = locate_label(labels[is_fraction.argmax()]) if is_fraction.any() else None
        low, high = locate_label(labels.min()), locate_label(labels.max())
        classes: ClassCounts | None = None
        if count_classes and fraction is None and max(-low[0], high[0]) <= 2**53:
            if high[0] - low[0] == 1:  # avoids a sort
                count = int(np.count_nonzero(labels == low[0]))
                classes = {int(low[0]): (count, low[1])}
                classes[int(high[0])] = len(labels) - count, high[1]
            else:
                options: Any = {"return_index": origin.has_multiple, "return_counts": True}
                unique = np.unique(labels, **options)
                values, *rows, counts = (part[: MAX_CLASSES + 1].tolist() for part in unique)
                classes = _build_class_counts(
                    map(int, values), counts, rows[0] if rows else None, origin
                )
        return LabelStatistics(low, high, fraction, classes, residual_range=(low[0], high[0]))

    @staticmethod
    def from_text(labels: pa.Array, origin: RowOrigin) -> LabelStatistics:
        """Summarize text `labels` from `origin`."""
        names, counts = pc.value_counts(labels)[: MAX_CLASSES + 1].flatten()
        rows = pc.index_in(names, labels).to_pylist() if origin.has_multiple else None
        class_counts = _build_class_counts(to_categories(names), counts.to_pylist(), rows, origin)
        return LabelStatistics(class_counts=class_counts, text_source=origin.get_name(0))

    def merge(self, other: LabelStatistics) -> LabelStatistics:
        """Return the statistics of the rows of both `self` and `other`."""
        classes = None
        if self.class_counts is not None and other.class_counts is not None:
            classes = dict(self.class_counts)
            for name, (row_count, source) in other.class_counts.items():
                previous_count, source = classes.get(name, (0, source))
                classes[name] = previous_count + row_count, source
        lows, highs = zip(self.residual_range, other.residual_range, strict=True)
        return LabelStatistics(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.non_integer or other.non_integer,
            classes if classes is not None and len(classes) <= MAX_CLASSES else None,
            self.text_source or other.text_source,
            max(self.max_weight, other.max_weight),
            (min(*lows), max(*highs)),
        )

    def check_total_weight(self) -> None:
        """Raise if no row has a positive weight."""
        if not self.max_weight:
            raise TallyboostError("Every row of the training data has weight 0.")

    def encode_classes(
        self, classes: Sequence[Category] | None, column: str | None
    ) -> LabelStatistics:
        """Return the statistics after `encode_labels`. Raises if `column` exceeds `classes`."""
        if _is_identity_encoding(classes):
            if source := self.text_source:
                raise TallyboostError(f"Column {column!r} of {source} must contain numbers.")
            return self
        assert classes is not None
        class_set = set(classes)
        occurrences = [(name, source) for name, (_, source) in (self.class_counts or {}).items()]
        bounds = self.non_integer, self.minimum, self.maximum
        occurrences += [entry for entry in bounds if entry and entry[1]]
        unknown = next((entry for entry in occurrences if entry[0] not in class_set), None)
        if unknown or self.class_counts is None:
            detail = f" of {unknown[1]} contains {unknown[0]!r}" if unknown else " has other values"
            preview = ", ".join(map(repr, classes[:10])) + ", ..." * (len(classes) > 10)
            raise TallyboostError(f"The classes are {preview}, but column {column!r}{detail}.")
        return LabelStatistics((0.0, ""), (len(classes) - 1.0, ""), max_weight=self.max_weight)


def _build_class_counts(
    names: Iterable[Category], counts: list[int], rows: list[int] | None, origin: RowOrigin
) -> ClassCounts:
    sources = map(origin.get_name, rows or [0] * len(counts))
    return dict(zip(names, zip(counts, sources, strict=True), strict=True))


def encode_labels(
    device: Device,
    role_values: Mapping[str, Array],
    classes: Sequence[Category] | None,
    label_shift: float | None,
) -> Array:
    """Return the labels in `role_values` as float32 on `device`.

    A classifier's labels become indices into `classes`. Unless `label_shift` is None, it and any
    offsets are subtracted.
    """
    labels = role_values["label"]
    if label_shift is not None:
        labels = labels - (role_values.get("offset", 0.0) + label_shift)
    if _is_identity_encoding(classes):
        return labels.astype(np.float32)
    assert classes is not None
    is_text = isinstance(classes[0], str)
    values = keys_to_labels(hash_categories(classes)) if is_text else np.array(classes, np.float64)
    order, xp = np.argsort(values), device.xp
    return xp.asarray(order, np.float32)[xp.searchsorted(xp.asarray(values[order][:-1]), labels)]


def _is_identity_encoding(classes: Sequence[Category] | None) -> bool:
    """With the classes 0 and 1, labels are not encoded, so they may be probabilities."""
    return classes is None or tuple(classes) == (0, 1)
