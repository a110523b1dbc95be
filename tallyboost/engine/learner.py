"""The workers' half of a learner, and the training loop that drives every learner."""

from __future__ import annotations

import copy
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices import Device
from tallyboost.engine import events
from tallyboost.engine.events import Event
from tallyboost.engine.messages import RoundResult, TrainingRequest, WorkerReport
from tallyboost.engine.progress import TrainingProgress
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import DEVICE_TIER, DISK_TIER, HOST_TIER, open_page_store
from tallyboost.engine.store.streaming import PageStreamer
from tallyboost.io.sharding import Shard
from tallyboost.metrics.evaluator import MetricEvaluator
from tallyboost.metrics.registry import Metric
from tallyboost.objectives.base import Objective
from tallyboost.objectives.rows import DatasetTotals

MAX_HESSIAN_SCALE_RATIO = 4  # within this factor, a continued model keeps its default penalties


class Learner[Progress: TrainingProgress](ABC):
    """Fits a model on one worker, resuming from `request.progress`.

    Rank 0 sends the client the learner's setup messages, then `DataLoaded`, then each
    `RoundResult`. There, an instance of `progress_class` accumulates them.
    """

    progress_class: ClassVar[type[TrainingProgress]]
    max_pending_results = 0  # iterations that may start before a result is read

    def __init__(
        self, communicator: Communicator, streamer: PageStreamer, request: TrainingRequest[Progress]
    ) -> None:
        self._device, self._communicator = communicator.device, communicator
        self._streamer, self._request, self._params = streamer, request, request.params
        self._store = open_page_store(self._device, communicator.transport, request.params)
        self._evaluators: dict[str, MetricEvaluator] = {}  # by validation set
        self.report = WorkerReport()

    @abstractmethod
    def initialize(self, shards: list[Shard]) -> None:
        """Load `shards`, the training shard first. Send the setup messages and `DataLoaded`."""

    @abstractmethod
    def begin_training(self) -> None:
        """Prepare the first iteration."""

    @abstractmethod
    def run_iteration(self) -> Callable[[], RoundResult]:
        """Start the next round, and return a function that waits for its result."""

    @abstractmethod
    def end_iteration(self, is_stop_requested: bool) -> bool:
        """Return whether to stop, identically on all ranks. `is_stop_requested` is this rank's."""

    @abstractmethod
    def end_training(self) -> None:
        """Add the learner's entries to `report`. It may adjust the byte counters."""

    def run_iterations(self) -> None:
        """Run the remaining rounds, or until `end_iteration` stops them, and complete `report`."""
        communicator, transport = self._communicator, self._communicator.transport
        communicator.elapsed_seconds, initial_bytes_sent = 0.0, communicator.bytes_sent
        initial_bytes_streamed = self._streamer.bytes_transferred
        pending: deque[Callable[[], RoundResult]] = deque()
        with self._time_phase("train"):
            self.begin_training()
            for _ in range(self._request.remaining_round_count):
                transport.check_aborted()
                pending.append(self.run_iteration())
                events.emit(Event.ROUND_SCORED)
                if len(pending) > self.max_pending_results:
                    self._send_to_client(pending.popleft()())
                if self.end_iteration(transport.is_stop_requested()):
                    break
            for get_result in pending:
                self._send_to_client(get_result())
            bytes_streamed = (self._streamer.bytes_transferred - initial_bytes_streamed).tolist()
            self._record_usage(communicator.bytes_sent - initial_bytes_sent, *bytes_streamed)
            self.end_training()
        self.report.phase_seconds["exchange"] = communicator.elapsed_seconds

    def _record_usage(self, bytes_sent: int, pcie_bytes: int, disk_bytes: int) -> None:
        communicator, bytes_by_tier = self._communicator, self._store.bytes_by_tier
        has_gpu = self._device.has_device_memory
        self.report.counters |= {
            "bytes_exchanged": bytes_sent,
            "bytes_streamed": pcie_bytes + disk_bytes,
            "bytes_streamed_from_disk": disk_bytes,
            "bytes_on_gpu": bytes_by_tier[DEVICE_TIER] * has_gpu,
            "bytes_on_host": bytes_by_tier[HOST_TIER if has_gpu else DEVICE_TIER],
            "bytes_on_disk": bytes_by_tier[DISK_TIER],
        }
        backend = "nccl" if communicator.nccl else "dask" if communicator.world_size > 1 else None
        self.report.metadata |= {"device": self._device.device_type, "collective": backend}

    @contextmanager
    def _time_phase(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        events.emit(Event.PHASE_STARTED, phase)
        yield
        self._device.synchronize()
        self.report.phase_seconds[phase] = time.perf_counter() - start_time

    def _scale_defaults(self, objective: Objective, rows: PageSet, totals: DatasetTotals) -> float:
        """Multiply the default penalties by the hessian scale of `rows`, and return that scale."""
        scale, init_scale = self._request.hessian_scale, self._request.progress.init_hessian_scale
        if not scale:
            scale = objective.compute_hessian_scale(self._device, self._communicator, rows, totals)
            scale, max_ratio = float(np.float32(scale)), MAX_HESSIAN_SCALE_RATIO
            if init_scale and 1 / max_ratio < scale / init_scale < max_ratio:
                scale = init_scale
        self._params = replace(self._request, hessian_scale=scale).scaled_params
        return scale

    def _create_evaluators(
        self, valid_sets: Sequence[PageSet], objective: Objective, metrics: Sequence[Metric]
    ) -> None:
        context = self._device, self._communicator
        for name, rows in zip(self._request.valid_names, valid_sets, strict=True):
            totals = DatasetTotals.from_pages(*context, rows, f"validation set {name!r}")
            self._evaluators[name] = MetricEvaluator(*context, rows, totals, objective, metrics)

    def _send_to_client(self, message: object) -> None:
        if self._communicator.rank == 0:
            self._communicator.transport.send_to_client(message)


def run_learner(
    learner_class: type[Learner],
    request: TrainingRequest,
    device: Device,
    communicator: Communicator,
    shards: list[Shard],
) -> WorkerReport:
    """The worker function of training: fit `request` on `shards` with a `learner_class`."""
    request = replace(request, progress=copy.copy(request.progress))  # a local client updates it
    with PageStreamer(device, communicator.transport.check_aborted) as streamer:
        learner = learner_class(communicator, streamer, request)
        learner.initialize(shards)
        events.emit(Event.LEARNER_INITIALIZED)
        learner.run_iterations()
        events.emit(Event.TRAINING_FINISHED)
    return learner.report
