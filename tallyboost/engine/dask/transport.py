"""A job's task on a Dask worker, and its transport, which uses Dask's comms and TLS."""

from __future__ import annotations

import asyncio
import functools
import pickle
import time
from collections import defaultdict
from collections.abc import Collection, Coroutine, Sequence
from concurrent.futures import Future, wait
from typing import Any

from distributed import get_worker
from distributed.comm import Comm, get_address_host
from distributed.protocol import to_serialize

from tallyboost.engine import events
from tallyboost.engine.dask import _compat
from tallyboost.engine.dask.worker_plugin import DELIVER_OPERATION, PartitionSlice, get_plugin
from tallyboost.engine.events import Event
from tallyboost.engine.job import Job
from tallyboost.engine.store.page_store import PageStore
from tallyboost.exceptions import JobAbortedError, TallyboostError
from tallyboost.io.dataframe import SpillableFrame
from tallyboost.io.sharding import Shard

WORKER_POLL_SECONDS = 0.1
MIN_OUT_OF_BAND_BYTES = 1 << 17  # a buffer of this size is sent as a separate frame, without a copy


class DaskTransport:
    """The `Transport` of one attempt on one worker. It takes over the retained page store."""

    def __init__(self, attempt_id: str, rank: int, addresses: Sequence[str], timeout: float):
        self._worker = worker = get_worker()
        plugin = get_plugin(worker)
        if plugin is None or attempt_id not in plugin.message_queues:
            raise JobAbortedError(f"Worker {worker.address} has no message queue for the job.")
        self._plugin, self.message_queue = plugin, plugin.message_queues[attempt_id]
        self._attempt_id, self._addresses, self._timeout = attempt_id, addresses, timeout
        self._is_cancelled = _compat.create_cancellation_check(worker)
        self._send_error: str | None = None
        self._comms: dict[int, Comm] = {}
        self._send_locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.rank, self.world_size = rank, len(addresses)
        self.thread_count: int | None = _compat.get_thread_count(worker)
        self.memory_limit = _compat.get_memory_limit(worker)
        hosts = list(map(get_address_host, addresses))
        self.is_single_host, self.workers_per_host = len(set(hosts)) == 1, hosts.count(hosts[rank])
        self.workers_per_gpu, self.uses_nccl = 1, False
        self.local_directory: str | None = worker.local_directory
        self.is_encrypted = _compat.requires_encryption(worker) or any(
            address.startswith(("tls:", "wss:")) for address in addresses
        )
        self.store: PageStore | None = plugin.page_stores.pop(attempt_id, None)
        self.message_queue.transport = self

    def close(self) -> None:
        """Close the connections and the message queue, and return the page store to the plugin."""
        self._submit(self._close_comms())
        self._plugin.retain_page_store(self._attempt_id, self.store)
        self.store = self.message_queue.transport = None
        self._plugin.message_queues.pop(self._attempt_id, None)

    def send(self, rank: int, tag: int, message: Any) -> int:
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= MIN_OUT_OF_BAND_BYTES:
                buffers.append(buffer.raw())
            return buffer.raw().nbytes < MIN_OUT_OF_BAND_BYTES

        header = pickle.dumps(message, protocol=5, buffer_callback=is_in_band)
        events.emit(Event.MESSAGE_SENDING, size := len(header) + sum(map(len, buffers)))
        self._submit(self._write_frames(rank, tag, [header, *map(to_serialize, buffers)]))
        return size

    def receive(self, rank: int, tag: int) -> Any:
        queue, start_time = self.message_queue, time.monotonic()
        with queue.condition:
            while (rank, tag) not in queue.peer_messages:
                self.check_aborted(start_time, self._addresses[rank])
                queue.condition.wait(WORKER_POLL_SECONDS)
            header, *buffers = queue.peer_messages.pop((rank, tag))
        return pickle.loads(header, buffers=buffers)

    def check_aborted(self, waiting_since: float | None = None, awaited: str = "its peers") -> None:
        if self._is_cancelled():
            raise JobAbortedError("The job was cancelled, or this worker is closing.")
        if self._send_error:
            raise JobAbortedError(self._send_error)
        if waiting_since is not None and time.monotonic() - waiting_since > self._timeout:
            raise TallyboostError(
                f"Worker {self._addresses[self.rank]} waited {self._timeout:g} s for {awaited}. "
                f"If a step needs longer than timeout={self._timeout:g}, increase it."
            )

    def send_to_client(self, message: Any) -> None:
        self.message_queue.client_messages.append(message)

    def is_stop_requested(self) -> bool:
        return self.message_queue.is_stop_requested

    def fetch_partition(self, rows: PartitionSlice, columns: Collection[str]) -> Any:
        """Block until a frame of `columns` of `rows` is available, and return it."""
        future, start_time = self._submit(self._plugin.fetch_rows(rows, columns)), time.monotonic()
        try:
            while not wait([future], WORKER_POLL_SECONDS).done:
                self.check_aborted(start_time, "a partition of the Dask frame")
            return future.result()
        finally:
            future.cancel()

    def _submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return _compat.submit_coroutine(self._worker, coroutine)

    async def _write_frames(self, rank: int, tag: int, frames: list[Any]) -> None:
        address = self._addresses[rank]
        body = {"attempt_id": self._attempt_id, "sender": self.rank, "tag": tag, "frames": frames}
        try:
            async with self._send_locks[rank]:
                if rank not in self._comms:
                    self._comms[rank] = await _compat.connect_to_peer(self._worker, address)
                await self._comms[rank].write({"op": DELIVER_OPERATION, "reply": False, **body})
        except Exception as error:
            self._send_error = f"Lost the connection to worker {address}: {error}"

    async def _close_comms(self) -> None:
        for rank, lock in list(self._send_locks.items()):
            async with lock:  # waits for pending writes
                if rank in self._comms:
                    await self._comms[rank].close()


class WorkerTask:
    """One worker's task in an attempt. It is a class so that Dask does not search it for keys."""

    def __init__(
        self, job: Job, attempt_id: str, rank: int, addresses: list[str], shards: list[Shard]
    ) -> None:
        self._job, self._shards = Job(job.worker_function, job.params), shards
        self._transport_args = attempt_id, rank, addresses, job.params.timeout

    def __call__(self, *frames: Any) -> tuple[Any, list[Any]]:
        """Return the job's result and the unpolled messages. Fragments index into `frames`."""
        transport = DaskTransport(*self._transport_args)

        def import_frame(handle: PartitionSlice | int) -> Any:
            if isinstance(handle, PartitionSlice):
                return SpillableFrame(functools.partial(transport.fetch_partition, handle))
            return frames[handle]

        try:
            shards = [s.map_fragments(lambda f: f.attach_frame(import_frame)) for s in self._shards]
            result = self._job.run_on_worker(transport, shards)
        finally:
            transport.close()
        return result, transport.message_queue.drain_client_messages()
