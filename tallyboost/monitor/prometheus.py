"""Prometheus gauges of jobs. Importing this adds them to the registry behind Dask's /metrics."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tallyboost.monitor.status import JobSource, JobStatus

JOB_SOURCES: weakref.WeakSet[JobSource] = weakref.WeakSet()
METRIC_HELP = {
    "job_info": "1, labelled with the job's phase, label column and objective",
    "elapsed_seconds": "Time since the job started",
    "remaining_seconds": "Estimated time until the last round, at the recent rate",
    "round": "Rounds completed",
    "planned_rounds": "Rounds requested",
    "best_round": "The round with the best validation score",
    "recoveries": "Recoveries from the loss of a worker",
    "score": "The latest value of a metric",
    "exchanged_bytes": "Bytes sent between workers during the rounds",
    "voting_saved_bytes": "Histogram bytes that voting skipped, net of votes, before packing",
    "feature_importance_ratio": "A top feature's fraction of the total importance",
    "worker_rows": "Training rows on a worker",
    "worker_phase_seconds": "A worker's time in each phase",
    "worker_memory_bytes": "Memory in use",
    "worker_budget_bytes": "Memory that the job may use",
    "worker_page_bytes": "Page bytes in each storage tier",
}


class JobCollector(Collector):
    """Exports the jobs of all JOB_SOURCES."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"tallyboost_{name}", METRIC_HELP[name]) for name in METRIC_HELP
        }
        for job in (job for source in list(JOB_SOURCES) for job in source.list_jobs()):
            # A duplicate series invalidates the entire scrape, and truncated names can collide.
            unique = {(n, tuple(labels.items())): v for n, labels, v in _iter_samples(job)}
            for (name, labels), value in unique.items():
                if value is not None:
                    family = families[name]
                    family.add_sample(family.name, {"job_id": job["id"], **dict(labels)}, value)
        yield from families.values()


def _iter_samples(job: JobStatus) -> Iterator[tuple[str, dict[str, str], float | None]]:
    yield "job_info", {name: job[name] or "" for name in ("phase", "label", "objective")}, 1
    yield "elapsed_seconds", {}, job["seconds"]
    yield "remaining_seconds", {}, job["seconds_left"]
    yield "round", {}, job["round"]
    yield "planned_rounds", {}, job["rounds"]
    yield "best_round", {}, job["best"] and job["best"]["round"]
    yield "recoveries", {}, job["recoveries"]
    yield "exchanged_bytes", {}, job["bytes_sent"]
    yield "voting_saved_bytes", {}, job["bytes_without_voting"] - job["bytes_with_voting"]
    for curve in job["curves"]:
        curve_type = "training" if curve["training"] else "validation"
        labels = {"kind": curve_type, "data": curve["data"], "metric": curve["metric"]}
        yield "score", labels, curve["values"][-1]
    for feature in job["top_features"]:
        yield "feature_importance_ratio", {"feature": feature["name"]}, feature["share"]
    for worker in (worker for worker in job["workers"] if not worker["lost"]):
        labels = {"worker": worker["address"]}
        yield "worker_rows", labels, worker["rows"]
        for phase, seconds in worker["seconds"].items():
            yield "worker_phase_seconds", labels | {"phase": phase}, seconds
        for memory_type, memory in worker["memory"].items():
            yield "worker_memory_bytes", labels | {"memory": memory_type}, memory["used"]
            yield "worker_budget_bytes", labels | {"memory": memory_type}, memory["budget"]
        for tier, nbytes in worker["pages"].items():
            yield "worker_page_bytes", labels | {"tier": tier}, nbytes


REGISTRY.register(JobCollector())
