"""A job's status: everything that the monitor displays, as one JSON-serializable dict."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections import Counter, defaultdict, deque
from typing import Any, Protocol

from tallyboost.engine.coordinator import BestScore, TrainingCoordinator
from tallyboost.monitor.curves import Points, TrainingScoreAggregator, build_curves, to_json_number
from tallyboost.monitor.formatting import truncate_name
from tallyboost.monitor.worker_metrics import WorkerSample

JOB_PHASES = ("start", "sketch", "bin", "train")
TERMINAL_PHASES = ("finished", "failed", "interrupted", "abandoned")
BYTE_COUNTERS = ("bytes_sent", "bytes_without_voting", "bytes_with_voting")  # summed over workers
TOP_FEATURE_COUNT = 10
MAX_LISTED_RECOVERIES = 20
MAX_LISTED_LOST_WORKERS = 20
RATE_WINDOW_SIZE = 120  # observations over which the time per round is averaged

JobStatus = dict[str, Any]  # its keys are public, in /tallyboost.json
WorkerStatus = dict[str, Any]  # an element of its "workers"


class JobSource(Protocol):
    def list_jobs(self) -> list[JobStatus]:
        """Return the statuses to display, newest job first."""


class StatusTracker:
    """Polls `coordinator` from the monitor's thread, so monitoring adds no work to a round."""

    def __init__(self, coordinator: TrainingCoordinator) -> None:
        self.job_id, self._coordinator = uuid.uuid4().hex[:8], coordinator
        self.attempt = 0
        self._start_timestamp, self._start_time = time.time(), time.monotonic()
        remaining_rounds = coordinator.get_state()[0].remaining_round_count
        self._planned_rounds = coordinator.completed_round_count + remaining_rounds
        self._lock = threading.Lock()  # samples arrive on Dask's event loop
        self._samples: dict[str, WorkerSample] = {}  # the latest, by worker address
        # Totals of previous attempts: seconds by worker address and phase, and BYTE_COUNTERS.
        self._previous_seconds: dict[str, Counter[str]] = defaultdict(Counter)
        self._previous_bytes: Counter[str] = Counter()
        self._recoveries: deque[dict[str, float]] = deque(maxlen=MAX_LISTED_RECOVERIES)
        self._training_scores = TrainingScoreAggregator()
        self._round_times: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW_SIZE)
        self._importances, self._importance_cursor = Counter[str](), 0

    def add_sample(self, sample: WorkerSample) -> None:
        """Store `sample` as its worker's latest, unless it is from an outdated attempt."""
        with self._lock:
            address, attempt = sample["address"], sample["attempt"]
            if (previous := self._samples.get(address)) and previous["attempt"] != attempt:
                if previous["attempt"] > attempt:
                    return
                self._previous_seconds[address].update(previous["seconds"])
                self._previous_bytes.update({name: previous[name] for name in BYTE_COUNTERS})
            self._samples[address] = sample
            for round_number, sums in sample["training_sums"]:
                self._training_scores.add_sums(attempt, sample["world_size"], round_number, sums)

    def record_worker_loss(self) -> None:
        """Record a recovery, and start the next attempt."""
        with self._lock:
            self.attempt += 1
            round_count = self._coordinator.completed_round_count
            self._recoveries.append({"round": round_count, "seconds": self._elapsed_seconds})
            self._round_times.clear()

    def get_training_scores(self) -> dict[str, Points]:
        """Return each training metric's points, for the rounds that the coordinator accepted."""
        with self._lock:
            return self._training_scores.get_scores_until(self._coordinator.completed_round_count)

    def get_status(self, terminal_phase: str | None, error_name: str | None) -> JobStatus:
        """Return the current status. `terminal_phase` and `error_name` describe an ended job."""
        coordinator = self._coordinator
        (request, history), best = coordinator.get_state(), coordinator.best_score
        with self._lock:
            workers, recoveries = self._list_workers(), list(self._recoveries)
            all_samples = list(self._samples.values())
            samples = [sample for sample in all_samples if sample["attempt"] == self.attempt]
            byte_totals = {
                name: self._previous_bytes[name] + sum(sample[name] for sample in all_samples)
                for name in BYTE_COUNTERS
            }
            phase, progress = self._get_progress(samples)
            is_training = phase == "train" and not terminal_phase
            round_seconds = self._measure_round_seconds() if is_training else None
        best_round = best.iteration + 1 if best else None
        return {
            "id": self.job_id,
            "label": truncate_name(request.schema.roles.label),
            "objective": coordinator.objective_name,
            "features": len(request.schema.features),
            "device": samples[0]["device"] if samples else None,
            "started": self._start_timestamp,
            "seconds": self._elapsed_seconds,
            "phase": terminal_phase or phase,
            "phase_done": progress,
            "error": error_name,
            "round": coordinator.completed_round_count,
            "rounds": self._planned_rounds,
            "seconds_a_round": round_seconds,
            "seconds_left": round_seconds and round_seconds * request.remaining_round_count,
            "best": _format_best_score(best) if best else None,
            "curves": build_curves(history, self.get_training_scores(), best_round),
            "workers": workers,
            **byte_totals,
            "top_features": self._list_top_features(),
            "recoveries": self.attempt,
            "recent_recoveries": recoveries,
        }

    @property
    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _get_progress(self, samples: list[WorkerSample]) -> tuple[str, float]:
        """Return the slowest worker's phase, and the completed fraction of that phase."""
        phase = min((sample["phase"] for sample in samples), key=JOB_PHASES.index, default="start")
        if phase == "train":
            return phase, self._coordinator.completed_round_count / max(self._planned_rounds, 1)
        rows_read = sum(
            min(s["rows_read"], s["rows_to_read"]) if s["phase"] == phase else s["rows_to_read"]
            for s in samples
        )
        fraction = rows_read / max(sum(sample["rows_to_read"] for sample in samples), 1)
        return "recover" if self.attempt else phase, fraction * (phase != "start")

    def _measure_round_seconds(self) -> float | None:
        """Observes only changes of round, so the estimate is stable during a slow round."""
        times, round_count = self._round_times, self._coordinator.completed_round_count
        if round_count and (not times or times[-1][1] != round_count):
            times.append((time.monotonic(), round_count))
        if len(times) < 2:
            return None
        return (times[-1][0] - times[0][0]) / (times[-1][1] - times[0][1])

    def _list_workers(self) -> list[WorkerStatus]:
        """A worker counts as lost once every worker of a later attempt has sent a sample."""
        last_attempt = max((sample["attempt"] for sample in self._samples.values()), default=0)
        active = [sample for sample in self._samples.values() if sample["attempt"] == last_attempt]
        is_complete = bool(active) and len(active) == active[0]["world_size"]
        workers = [
            {
                "address": address,
                "lost": is_complete and sample["attempt"] < last_attempt,
                "seconds": dict(Counter(sample["seconds"]) + self._previous_seconds[address]),
                **{name: sample[name] for name in ("rows", "memory", "pages")},
            }
            for address, sample in self._samples.items()
        ]
        lost = [worker for worker in workers if worker["lost"]][-MAX_LISTED_LOST_WORKERS:]
        return sorted((w for w in workers if not w["lost"]), key=lambda w: w["address"]) + lost

    def _list_top_features(self) -> list[dict[str, Any]]:
        importances, cursor = self._importances, self._importance_cursor
        self._importance_cursor = self._coordinator.update_importances(importances, cursor)
        total = importances.total()
        return [
            {"name": truncate_name(name), "share": importance / total}
            for name, importance in importances.most_common(TOP_FEATURE_COUNT)
            if 0 < importance < math.inf
        ]


def _format_best_score(best: BestScore) -> dict[str, Any]:
    return {
        "round": best.iteration + 1,
        "data": truncate_name(best.dataset_name),
        "metric": truncate_name(best.metric_name),
        "value": to_json_number(best.value),
    }
