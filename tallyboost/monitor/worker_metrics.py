"""Per-worker metrics. The job's thread only records events; a second thread sends samples."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from tallyboost.collective.communicator import Communicator
from tallyboost.devices.base import Device
from tallyboost.engine import events
from tallyboost.engine.circuit_breaker import CircuitBreaker
from tallyboost.engine.events import Event
from tallyboost.engine.job import WorkerFunction
from tallyboost.engine.store.page_store import DEVICE_TIER, DISK_TIER, HOST_TIER
from tallyboost.engine.trees.training_metrics import MetricSums
from tallyboost.io.sharding import Shard

EVENT_TOPIC = "tallyboost"  # in Dask's event log
SAMPLE_INTERVAL_SECONDS = 0.5
MAX_SAMPLES_PER_SECOND = 50  # from all workers together

WorkerSample = dict[str, Any]
SampleHandler = Callable[[WorkerSample], None]


class WorkerMetrics:
    """Accumulates the events of the worker that owns `communicator` and `shards`."""

    def __init__(self, communicator: Communicator, shards: list[Shard]) -> None:
        self._communicator, self._row_counts = communicator, [shard.row_count for shard in shards]
        self._counters: Counter[str] = Counter()  # reset at each phase
        self._unsent_sums: deque[tuple[int, MetricSums]] = deque()  # with their round numbers
        # At the start of each phase: its name, the time, and the communicator's seconds and bytes.
        self._phases: list[tuple[str, float, float, int]] = []

    def get_handlers(self) -> dict[Event, events.Handler]:
        """Return the handlers to subscribe on the job's thread."""
        return {
            Event.PHASE_STARTED: self._start_phase,
            Event.COUNTER_INCREMENTED: self._increment_counter,
            Event.TRAINING_SCORED: lambda *score: self._unsent_sums.append(score),
        }

    def _start_phase(self, phase: str) -> None:
        totals = self._communicator.elapsed_seconds, self._communicator.bytes_sent
        self._counters = Counter()
        self._phases.append((phase, time.monotonic(), *totals))

    def _increment_counter(self, name: str, amount: int) -> None:
        self._counters[name] += int(amount)

    def collect_sample(self) -> WorkerSample:
        """Return the current metrics. Reads only host state, so it never waits for the device."""
        communicator, phases, counters = self._communicator, list(self._phases), self._counters
        phase, _, initial_seconds, initial_bytes = phases[-1] if phases else ("start", 0, 0, 0)
        times = [*(entry[1] for entry in phases), time.monotonic()]
        seconds: dict[str, float] = defaultdict(float)
        for (name, *_), start, end in zip(phases, times, times[1:], strict=False):
            seconds[name] += end - start
        if is_training := phase == "train":
            exchange_seconds = communicator.elapsed_seconds - initial_seconds
            seconds["exchange"] = min(exchange_seconds, seconds["train"])
            seconds["train"] -= seconds["exchange"]
        return {
            "phase": phase,
            "world_size": communicator.world_size,
            "device": communicator.device.device_type,
            "seconds": dict(seconds),
            "rows_read": counters["rows_read"],
            "rows_to_read": int(sum(self._row_counts) if phase == "bin" else self._row_counts[0]),
            "bytes_sent": int(communicator.bytes_sent - initial_bytes) * is_training,
            "bytes_without_voting": counters["bytes_without_voting"],
            "bytes_with_voting": counters["bytes_with_voting"],
            "training_sums": [self._unsent_sums.popleft() for _ in range(len(self._unsent_sums))],
            **self._measure_memory(),
        }

    def _measure_memory(self) -> WorkerSample:
        store = self._communicator.transport.store
        device: Any = self._communicator.device  # only a CudaDevice has `get_pool_bytes`
        memory = {"host": {"used": psutil.Process().memory_info().rss, "budget": 0}}
        if store is None:
            return {"rows": 0, "memory": memory, "pages": {}}
        budget = store.budget
        memory["host"]["budget"] = int(budget.host_bytes)
        tiers = {"host": DEVICE_TIER, "disk": DISK_TIER}
        if device.has_device_memory:
            memory["gpu"] = {"used": device.get_pool_bytes(), "budget": int(budget.device_bytes)}
            tiers = {"gpu": DEVICE_TIER, "host": HOST_TIER, "disk": DISK_TIER}
        row_count = sum(page.row_count for page in store.pages.get(0, ())) or self._row_counts[0]
        pages = {name: int(store.bytes_by_tier[tier]) for name, tier in tiers.items()}
        return {"rows": int(row_count), "memory": memory, "pages": pages}


@dataclass
class InstrumentedWork:
    """Wraps `worker_function` to send samples periodically, and once more when it ends.

    Samples go to `on_sample` or, if that is None, to Dask's event log.
    """

    worker_function: WorkerFunction
    job_id: str
    on_sample: SampleHandler | None
    attempt: int = 0

    def __call__(self, device: Device, communicator: Communicator, shards: list[Shard]) -> Any:
        metrics, stopped = WorkerMetrics(communicator, shards), threading.Event()
        breaker = CircuitBreaker("worker metrics")
        address, handler = ("this process", self.on_sample) if self.on_sample else _get_dask_sink()
        origin = {"job_id": self.job_id, "attempt": self.attempt, "address": address}
        interval = max(SAMPLE_INTERVAL_SECONDS, communicator.world_size / MAX_SAMPLES_PER_SECOND)

        def send_sample() -> None:
            with breaker:
                handler(metrics.collect_sample() | origin)

        def send_periodically() -> None:
            while not stopped.wait(interval):
                send_sample()

        sampler = threading.Thread(target=send_periodically, name="tallyboost-metrics", daemon=True)
        sampler.start()
        try:
            with events.subscribe_job(metrics.get_handlers()):
                return self.worker_function(device, communicator, shards)
        finally:
            stopped.set()
            sampler.join()
            send_sample()


def _get_dask_sink() -> tuple[str, SampleHandler]:
    """Return the current Dask worker's address, and a function that logs a sample as its event."""
    from distributed import get_worker

    worker = get_worker()
    return worker.address, functools.partial(worker.log_event, EVENT_TOPIC)
