"""A job's learning curves, aggregated and downsampled on the client."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from tallyboost.engine.trees.training_metrics import MetricSums, combine_metric_sums
from tallyboost.model.serialization.document import EvalHistory
from tallyboost.monitor.formatting import truncate_name

MAX_CURVE_POINTS = 400
MAX_CURVES = 24
MAX_INCOMPLETE_ROUNDS = 1000  # rounds that some worker has not reported yet

Points = dict[int, float]  # a metric's values by round number
Curve = dict[str, Any]  # an element of a job status's "curves"


class TrainingScoreAggregator:
    """Combines the workers' metric sums over their training rows."""

    def __init__(self) -> None:
        self._incomplete: dict[tuple[int, int], list[MetricSums]] = {}  # by attempt and round
        self._points: dict[str, Points] = defaultdict(dict)  # by metric

    def add_sums(self, attempt: int, world_size: int, round_number: int, sums: MetricSums) -> None:
        """Add one worker's `sums`. A round is scored once `world_size` workers have reported it."""
        received = self._incomplete.setdefault((attempt, round_number), [])
        received.append(sums)
        if len(received) == world_size:
            del self._incomplete[attempt, round_number]
            for metric in sums:
                points = self._points[metric]
                points[round_number] = combine_metric_sums(metric, [s[metric] for s in received])
                if len(points) > MAX_CURVE_POINTS:
                    self._points[metric] = _halve_points(points)
        elif len(self._incomplete) > MAX_INCOMPLETE_ROUNDS:
            del self._incomplete[next(iter(self._incomplete))]

    def get_scores_until(self, last_round: int) -> dict[str, Points]:
        """Return each metric's points up to `last_round`, which the workers may have passed."""
        return {
            metric: {number: points[number] for number in sorted(points) if number <= last_round}
            for metric, points in self._points.items()
        }


def build_curves(
    history: EvalHistory, training_scores: dict[str, Points], best_round: int | None
) -> list[Curve]:
    """Return the curves of `training_scores`, then those of `history`.

    Downsampling keeps the first round, `best_round` and the last round.
    """
    curves = [_build_curve("training", True, *item) for item in training_scores.items()]
    for name, scores in list(history.items()):  # copied, since the job's thread extends them
        for metric, values in list(scores.items()):
            points = {n: values[n - 1] for n in _select_rounds(len(values), best_round)}
            curves.append(_build_curve(name, False, metric, points))
    return [curve for curve in curves if curve["rounds"]][-MAX_CURVES:]


def to_json_number(value: float) -> float | None:
    """Return `value`, or None for NaN and infinity, which JSON cannot represent."""
    return float(value) if math.isfinite(value) else None


def _build_curve(dataset_name: str, is_training: bool, metric: str, points: Points) -> Curve:
    return {
        "data": truncate_name(dataset_name),
        "training": is_training,
        "metric": truncate_name(metric),
        "rounds": list(points),
        "values": list(map(to_json_number, points.values())),
    }


def _select_rounds(count: int, best_round: int | None) -> list[int]:
    # A power-of-two stride selects the same rounds in consecutive refreshes.
    stride = 1 << (count // MAX_CURVE_POINTS).bit_length()
    return sorted({*range(1, count, stride), count, min(best_round or count, count)} - {0})


def _halve_points(points: Points) -> Points:
    """Keep about half of `points`, evenly spaced over the rounds, with the first and the last."""
    last = max(points)
    round_by_bucket = {MAX_CURVE_POINTS * n // (2 * last): n for n in sorted(points)[::-1]}
    return {number: points[number] for number in (last, *round_by_bucket.values())}
