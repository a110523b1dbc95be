"""Runs a job on Dask. An attempt is one task on each worker, and a lost worker causes a retry."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Client, Future

from tallyboost.data.row_ranges import EMPTY_RANGES
from tallyboost.engine.dask import _compat
from tallyboost.engine.dask.supervisor import EXIT_TIMEOUT_SECONDS, AttemptSupervisor
from tallyboost.engine.dask.transport import WorkerTask
from tallyboost.engine.dask.worker_plugin import EnginePlugin, PartitionSlice
from tallyboost.engine.job import Job, MessageListener
from tallyboost.exceptions import JobAbortedError, TallyboostError
from tallyboost.io.dask_dataframe import secede_if_worker, spill_worker_data, wait_for_futures
from tallyboost.io.dataframe import slice_frame
from tallyboost.io.sharding import Shard, assign_shards
from tallyboost.io.source import DataSource

RESTART_TIMEOUT_SECONDS = 5
MAX_STALLED_ATTEMPTS = 3  # consecutive attempts without progress
RETRY_DELAY_SECONDS = 1.0  # lets the scheduler detect the loss

logger = logging.getLogger("tallyboost")
_thread_state = threading.local()


def resolve_dask_client(client: object) -> Client | None:
    """Validate `client`. If it is None, return the current client, if any."""
    if getattr(_thread_state, "has_cluster_lock", False):
        return None  # called from a callback, whose job occupies the cluster
    if client is None:
        with contextlib.suppress(ValueError):
            return Client.current()
    elif not isinstance(client, Client):
        raise TallyboostError(f"client must be a Dask Client, not a {type(client).__name__}.")
    elif client.status != "running":
        raise TallyboostError(f"The Dask client is {client.status}.")
    return client


@dataclass
class ClusterRunner:
    """Runs `job` on `datasets`, and passes the messages of rank 0 to `listener`."""

    job: Job
    datasets: Sequence[DataSource]
    feature_count: int
    client: Client
    listener: MessageListener
    _attempt_ids: list[str] = field(default_factory=list)
    _worker_count: int = 0  # of the last attempt

    def run_job(self) -> tuple[list[Any], int]:
        """Return the workers' results in rank order, and the recovery count."""
        # Concurrent jobs could deadlock, each occupying workers that the other waits for.
        with secede_if_worker(), _compat.acquire_cluster_lock(self.client, "tallyboost"):
            _thread_state.has_cluster_lock = True
            try:
                return self._run_with_retries(), len(self._attempt_ids) - 1
            finally:
                _thread_state.has_cluster_lock = False
                self._free_page_stores()

    def _run_with_retries(self) -> list[Any]:
        stalled_attempt_count = 0
        while True:
            progress = self.job.get_progress()
            try:
                return self._run_attempt()
            except JobAbortedError as error:
                has_progressed = self.job.get_progress() > progress
                stalled_attempt_count = 0 if has_progressed else stalled_attempt_count + 1
                if stalled_attempt_count == MAX_STALLED_ATTEMPTS:
                    raise TallyboostError(
                        f"The job failed after {MAX_STALLED_ATTEMPTS} attempts without progress. "
                        f"{error} Dask restarts workers that run out of memory: see their logs."
                    ) from error
                logger.warning("%s Retrying from the last completed step.", error)
                self.job.on_worker_loss()
                time.sleep(RETRY_DELAY_SECONDS)

    def _run_attempt(self) -> list[Any]:
        client, timeout, addresses = self.client, self.job.params.timeout, self._wait_for_workers()
        self._attempt_ids.append(attempt_id := f"tallyboost-{uuid.uuid4().hex}")
        supervisor = AttemptSupervisor(client, attempt_id, addresses, timeout)
        futures, results = [], []
        try:
            if partitions := [future for data in self.datasets for future in _get_futures(data)]:
                with supervisor.detect_worker_loss():
                    wait_for_futures(client, partitions, timeout)
                client.gather([future for future in partitions if future.status == "error"])
                # Not in the task: a worker that is paused by its memory limit would not start it.
                supervisor.run_on_workers(spill_worker_data)
            assignments = self._assign_shards(supervisor)
            frames: list[list[Future]] = [[] for _ in addresses]
            with supervisor.detect_worker_loss():
                shards = [
                    [_detach_frames(client, address, shard, scattered) for shard in assigned]
                    for address, assigned, scattered in zip(
                        addresses, assignments, frames, strict=True
                    )
                ]
                wait_for_futures(client, [*itertools.chain(*frames)], timeout)
            supervisor.open_message_queues()
            for rank, address in enumerate(addresses):
                task = WorkerTask(self.job, attempt_id, rank, addresses, shards[rank])
                options = {"key": (attempt_id, rank), "workers": [address], "priority": 100}
                futures.append(client.submit(task, *frames[rank], **options))
            results = supervisor.wait_for_results(futures, self.listener)
            return results
        finally:
            client.cancel(futures)
            if not results:
                supervisor.wait_for_exits()

    def _wait_for_workers(self) -> list[str]:
        timeout = self.job.params.timeout
        # Wait briefly for a restarting worker, which would otherwise be idle until the job ends.
        with contextlib.suppress(TimeoutError):
            if self._worker_count:
                self.client.wait_for_workers(self._worker_count, RESTART_TIMEOUT_SECONDS)
        try:
            self.client.wait_for_workers(1, timeout)
        except TimeoutError:
            raise TallyboostError(f"The cluster had no workers after {timeout:g} s.") from None
        addresses = sorted(self.client.nthreads())
        self._worker_count = len(addresses)
        return addresses

    def _assign_shards(self, supervisor: AttemptSupervisor) -> list[tuple[Shard, ...]]:
        """Return each rank's shard of each dataset. A retry assigns only rows that no store has."""
        addresses, is_retry = supervisor.addresses, len(self._attempt_ids) > 1
        stored = dict.fromkeys(addresses)
        if is_retry and self.job.can_reuse_pages():
            args = *self._attempt_ids[-2:], 3 * self.job.params.timeout
            stored = supervisor.call_plugins(EnginePlugin.transfer_page_store, *args)
        elif is_retry:
            supervisor.call_plugins(EnginePlugin.free_page_stores, self._attempt_ids)
        shards = []
        for index, dataset in enumerate(self.datasets):
            ranges = [(stored[address] or {}).get(index, EMPTY_RANGES) for address in addresses]
            located = self._locate_partitions(dataset) if is_retry else dataset
            shards.append(assign_shards(located, self.feature_count, addresses, ranges))
        return list(zip(*shards, strict=True))

    def _locate_partitions(self, dataset: DataSource) -> DataSource:
        """Partitions move when a worker retires, and are recomputed when it dies."""
        if not (futures := _get_futures(dataset)):
            return dataset
        owners = self.client.who_has(futures)
        fragments = [
            replace(f, worker_address=min(owners.get(f.future.key, ()), default=None))
            if f.future
            else f
            for f in dataset.fragments
        ]
        return replace(dataset, fragments=fragments)

    def _free_page_stores(self) -> None:
        """An unreachable worker frees its store when the lease expires."""
        with contextlib.suppress(JobAbortedError, OSError):
            addresses = sorted(self.client.nthreads())
            supervisor = AttemptSupervisor(self.client, "", addresses, EXIT_TIMEOUT_SECONDS)
            supervisor.call_plugins(EnginePlugin.free_page_stores, self._attempt_ids)


def _get_futures(dataset: DataSource) -> list[Future]:
    return [fragment.future for fragment in dataset.fragments if fragment.future]


def _detach_frames(client: Client, address: str, shard: Shard, scattered: list[Future]) -> Shard:
    """Replace each frame with a `PartitionSlice`, or scatter it and index it in `scattered`."""

    def export_frame(frame: Any, start: int, stop: int) -> PartitionSlice | int:
        if isinstance(frame, Future):
            return PartitionSlice(frame.key, start, stop)
        rows = slice_frame(frame, start, stop)
        scattered.extend(client.scatter([rows], workers=[address], hash=False))
        return len(scattered) - 1

    return shard.map_fragments(lambda fragment: fragment.detach_frame(export_frame))
