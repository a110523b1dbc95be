"""The state that outlives a task on a Dask worker: message queues, page stores and RPC handlers."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Worker, WorkerPlugin
from distributed.protocol import to_serialize

from tallyboost.collective.communicator import Transport
from tallyboost.engine import events
from tallyboost.engine.dask import _compat
from tallyboost.engine.events import Event
from tallyboost.engine.store.page_store import PageStore
from tallyboost.exceptions import JobAbortedError
from tallyboost.io.dask_dataframe import spill_worker_data

LEASE_SECONDS = 60.0
DELIVER_OPERATION, READ_ROWS_OPERATION = "tallyboost_deliver", "tallyboost_read_rows"


class MessageQueue:
    """One attempt's messages, shared by the worker's event loop and the task's thread."""

    def __init__(self) -> None:
        self.peer_messages: dict[tuple[int, int], list[Any]] = {}  # by sender and tag
        self.condition = threading.Condition()
        self.client_messages: deque[Any] = deque()
        self.transport: Transport | None = None  # set while the task runs
        self.is_stop_requested = False

    def drain_client_messages(self) -> list[Any]:
        """Remove and return the messages for the client."""
        with self.condition:
            return [self.client_messages.popleft() for _ in range(len(self.client_messages))]


@dataclass(frozen=True)
class PartitionSlice:
    """A reference to the rows from `start` to `stop` of a Dask frame's partition."""

    key: Key
    start: int
    stop: int


class EnginePlugin(WorkerPlugin):
    """Keys its state by attempt id. The scheduler stores the plugin without unpickling it."""

    name, idempotent = "tallyboost-engine", True

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self.message_queues: dict[str, MessageQueue] = {}
        self.page_stores: dict[str, PageStore] = {}  # retained between attempts
        handlers = _compat.get_rpc_handlers(worker)
        handlers[DELIVER_OPERATION] = _create_handler(worker, EnginePlugin._deliver_message)
        handlers[READ_ROWS_OPERATION] = _create_handler(worker, EnginePlugin._serve_rows)

    def teardown(self, worker: Worker) -> None:
        self.free_page_stores(list(self.page_stores))
        for operation in (DELIVER_OPERATION, READ_ROWS_OPERATION):
            _compat.get_rpc_handlers(worker).pop(operation, None)

    def open_message_queue(self, attempt_id: str) -> bool:
        """Start accepting messages for `attempt_id`, and return True."""
        self.message_queues[attempt_id] = MessageQueue()
        return True

    def has_task_started(self, attempt_id: str) -> bool:
        """Return whether the task of `attempt_id` is running or has finished."""
        queue = self.message_queues.get(attempt_id)
        return queue is None or queue.transport is not None

    def abandon_attempt(self, attempt_id: str) -> str | None:
        """Return "nccl" or "dask" if the task of `attempt_id` is running. Else it cannot start."""
        # Read once: the task's thread clears the queue and the transport as it exits.
        transport = getattr(self.message_queues.get(attempt_id), "transport", None)
        if transport is None:
            self.message_queues.pop(attempt_id, None)
            return None
        return "nccl" if transport.uses_nccl else "dask"

    def poll_client_messages(self, attempt_id: str, is_stop_requested: bool) -> list[Any]:
        """Pass `is_stop_requested` to the task of `attempt_id`, and return its new messages."""
        if (queue := self.message_queues.get(attempt_id)) is None:
            return []
        queue.is_stop_requested = is_stop_requested
        return queue.drain_client_messages()

    def retain_page_store(
        self, attempt_id: str, store: PageStore | None, lease_seconds: float = LEASE_SECONDS
    ) -> None:
        """Register `store` under `attempt_id`. It is freed after `lease_seconds` unless claimed."""
        if store is not None:
            self.page_stores[attempt_id], loop = store, self._worker.loop
            loop.add_callback(loop.call_later, lease_seconds, self.free_page_stores, [attempt_id])

    def transfer_page_store(
        self, previous_attempt_id: str, attempt_id: str, lease_seconds: float
    ) -> dict[int, np.ndarray]:
        """Register the store of `previous_attempt_id` under `attempt_id` for `lease_seconds`.

        Returns the stored row ranges, of shape (range_count, 2), by dataset index.
        Stores of earlier attempts are excluded: their rows may have been reassigned.
        """
        store = self.page_stores.pop(previous_attempt_id, None)
        self.retain_page_store(attempt_id, store, lease_seconds)
        row_ranges = store.row_ranges if store else {}
        events.emit(Event.PAGE_STORE_TRANSFERRED, attempt_id)
        return row_ranges

    def free_page_stores(self, attempt_ids: list[str]) -> None:
        """Free the pages and spill files that are retained under `attempt_ids`."""
        for attempt_id in attempt_ids:
            if store := self.page_stores.pop(attempt_id, None):
                store.close()

    async def fetch_rows(self, rows: PartitionSlice, columns: Collection[str]) -> Any:
        """Return a frame of `columns` of `rows`, from any worker that stores the partition.

        Dask may move a partition, so each read locates it again. This runs on the event loop, as
        Dask's spilling does.
        """
        worker, arguments = self._worker, {**vars(rows), "columns": list(columns)}
        if rows.key in worker.data:
            return self._read_rows(**arguments)
        try:
            for address in await _compat.locate_key(worker, rows.key):
                # The peer slices the partition, so only these rows and columns are transferred.
                call = _compat.call_rpc_handler(worker, address, READ_ROWS_OPERATION, **arguments)
                if frames := await call:
                    return frames[0]
        except OSError as error:
            raise JobAbortedError(f"Lost the worker of partition {rows.key}: {error}") from None
        raise JobAbortedError(f"Partition {rows.key} of the Dask frame was lost.")

    def _deliver_message(self, attempt_id: str, sender: int, tag: int, frames: list[Any]) -> None:
        if queue := self.message_queues.get(attempt_id):
            with queue.condition:
                queue.peer_messages[sender, tag] = frames
                queue.condition.notify()

    def _serve_rows(self, key: Key, start: int, stop: int, columns: list[str]) -> list[Any]:
        if key not in self._worker.data:
            return []
        return [to_serialize(self._read_rows(key, start, stop, columns))]

    def _read_rows(self, key: Key, start: int, stop: int, columns: list[str]) -> Any:
        spill_worker_data(self._worker)
        frame, names = _compat.read_without_unspilling(self._worker, key), set(columns)
        indices = [index for index, name in enumerate(frame) if str(name) in names]
        return frame.iloc[start:stop].iloc[:, indices]  # in one step, pandas copies entire columns


def get_plugin(worker: Worker) -> EnginePlugin | None:
    """Return `worker`'s plugin, or None if it has not been set up."""
    plugin = worker.plugins.get(EnginePlugin.name)
    return plugin if isinstance(plugin, EnginePlugin) else None


def call_plugin(method: Callable[..., Any], args: tuple[Any, ...], dask_worker: Worker) -> Any:
    """For `Client.run`: return `method(plugin, *args)`, or None if `dask_worker` has no plugin."""
    plugin = get_plugin(dask_worker)
    return plugin and method(plugin, *args)


def _create_handler(worker: Worker, method: Callable[..., Any]) -> Callable[..., Any]:
    """Dask caches a handler after its first call, so it must not be bound to one plugin."""

    def handle_message(**arguments: Any) -> Any:
        plugin = get_plugin(worker)
        return plugin and method(plugin, **arguments)

    return handle_message
