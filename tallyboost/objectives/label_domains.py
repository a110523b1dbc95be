"""The labels that objectives and metrics accept."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tallyboost.data.labels import LabelStatistics
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives.options import LossOptions

FLOAT32_UNDERFLOW = 2.0**-150  # labels are stored as float32, which rounds up to this to 0


@dataclass(frozen=True)
class LabelDomain:
    """A closed interval of valid labels."""

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    is_positive: bool = False  # whether 0 is excluded
    note: str = ""  # appended to the description in error messages

    def check_labels(self, labels: LabelStatistics, column: str | None, consumer: str) -> None:
        """Raise if `labels` of `column` are outside the domain of `consumer`."""
        violations = [labels.non_integer] if self.is_integer and labels.non_integer else []
        if labels.maximum[0] > self.high:
            violations.insert(0, labels.maximum)
        underflows = self.is_positive and labels.minimum[0] <= FLOAT32_UNDERFLOW
        if labels.minimum[0] < self.low or underflows:
            violations.insert(0, labels.minimum)
        if violations:
            value, source = violations[0]
            raise TallyboostError(
                f"{consumer} requires {self._describe()}, "
                f"but column {column!r} of {source} contains {value:g}."
            )

    def _describe(self) -> str:
        interval = f"from {self.low:g} to {self.high:g}"
        if self.high == math.inf:
            interval = "above 0" if self.is_positive else f"of {self.low:g} or more"
        return f"{'integer ' if self.is_integer else ''}labels {interval}{self.note}"


REAL_LABELS = LabelDomain()
PROBABILITY_LABELS = LabelDomain(0, 1)
BINARY_LABELS = LabelDomain(0, 1, is_integer=True)
CLASS_LABELS = LabelDomain(0, is_integer=True)
NON_NEGATIVE_LABELS = LabelDomain(0)
POSITIVE_LABELS = LabelDomain(0, is_positive=True)


def get_relevance_domain(options: LossOptions) -> LabelDomain:
    """Return the domain of the labels that have an NDCG gain under `options`."""
    if not options.gains:
        return NON_NEGATIVE_LABELS
    note = " (the indices of label_gain)" if options.label_gain else ""
    return LabelDomain(0, len(options.gains) - 1, is_integer=True, note=note)
