"""The client's supervision of one attempt. Every wait here ends when a worker is lost."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, wait
from typing import Any

from distributed import Client, Future, KilledWorker

from tallyboost.engine.dask import _compat
from tallyboost.engine.dask.worker_plugin import EnginePlugin, call_plugin
from tallyboost.engine.job import MessageListener
from tallyboost.exceptions import JobAbortedError, TallyboostError

CLIENT_POLL_SECONDS = 0.05
LIVENESS_CHECK_SECONDS = 1.0
EXIT_TIMEOUT_SECONDS = 15.0

logger = logging.getLogger("tallyboost")


class AttemptSupervisor:
    """Calls the workers at `addresses`, and raises `JobAbortedError` when one is lost."""

    def __init__(self, client: Client, attempt_id: str, addresses: list[str], timeout: float):
        self._client, self._attempt_id, self._timeout = client, attempt_id, timeout
        self.addresses = addresses

    def run_on_workers(
        self, function: Callable[..., Any], *args: Any, addresses: list[str] | None = None
    ) -> dict[str, Any]:
        """Return `function(*args)` of each of `addresses`, in order. The default is all workers."""
        if not (addresses := self.addresses if addresses is None else addresses):
            return {}
        call = self._client.run(function, *args, workers=addresses, asynchronous=True)
        results = self._wait_for_call(call, addresses)
        return {address: results[address] for address in addresses}

    def call_plugins(
        self, method: Callable[..., Any], *args: Any, addresses: list[str] | None = None
    ) -> dict[str, Any]:
        """Like `run_on_workers`, for a `method` of `EnginePlugin`."""
        return self.run_on_workers(call_plugin, method, args, addresses=addresses)

    def open_message_queues(self) -> None:
        """Open the attempt's queue on each worker, registering the plugin if any worker lacks it.

        A warm cluster thus needs one round trip. A cluster that cannot import tallyboost fails
        before registration, which would otherwise prevent its future workers from starting.
        """

        async def register_plugin() -> None:
            await self._client.register_plugin(EnginePlugin())

        if not all(self.call_plugins(EnginePlugin.open_message_queue, self._attempt_id).values()):
            self._wait_for_call(register_plugin(), self.addresses)
            self.call_plugins(EnginePlugin.open_message_queue, self._attempt_id)

    @contextlib.contextmanager
    def detect_worker_loss(self) -> Iterator[None]:
        """Translate the various errors that Dask raises if a worker is lost during a transfer."""
        try:
            yield
        except (OSError, CancelledError, KeyError) as error:
            time.sleep(LIVENESS_CHECK_SECONDS)
            self._check_alive(self.addresses)
            raise TallyboostError(
                f"The frame's partitions were lost, or not ready within timeout={self._timeout:g}. "
                "Build the frame from files, so that Dask can recompute lost partitions."
            ) from error

    def wait_for_results(self, futures: list[Future], listener: MessageListener) -> list[Any]:
        """Pass rank 0's messages to `listener` until `futures` finish, and return their results."""
        should_stop, pending, root = False, self.addresses, self.addresses[0]
        start_time = liveness_check_time = time.monotonic()
        task_done = threading.Event()
        for future in futures:
            future.add_done_callback(lambda _: task_done.set())
        while any(future.status != "finished" for future in futures):
            task_done.wait(CLIENT_POLL_SECONDS)
            task_done.clear()
            if any(future.status in ("error", "cancelled") for future in futures):
                self._raise_root_cause(futures)
            if time.monotonic() - liveness_check_time > LIVENESS_CHECK_SECONDS:
                # A task that is restricted to a dead or paused worker would wait forever.
                self._check_alive(self.addresses)
                pending = self._find_pending_workers(pending, start_time)
                liveness_check_time = time.monotonic()
            poll = EnginePlugin.poll_client_messages, self._attempt_id, should_stop
            for message in self.call_plugins(*poll, addresses=[root])[root] or ():
                should_stop |= listener(message)
        gather = self._client.gather(futures, asynchronous=True)
        results = self._wait_for_call(gather, self.addresses)
        for message in results[0][1]:
            listener(message)
        return [result for result, _ in results]

    def wait_for_exits(self) -> None:
        """Wait for the cancelled tasks to exit, and restart workers that stay blocked in NCCL."""
        deadline, backends = time.monotonic() + EXIT_TIMEOUT_SECONDS, {}
        while time.monotonic() < deadline:
            with contextlib.suppress(JobAbortedError):
                alive = sorted(set(self.addresses) & set(self._client.nthreads()))
                survivors = AttemptSupervisor(self._client, "", alive, EXIT_TIMEOUT_SECONDS)
                backends = survivors.call_plugins(EnginePlugin.abandon_attempt, self._attempt_id)
                if not any(backends.values()):
                    return
            time.sleep(CLIENT_POLL_SECONDS)
        if blocked := [address for address, backend in backends.items() if backend == "nccl"]:
            logger.warning("Restarting workers that are blocked in NCCL: %s.", ", ".join(blocked))
            with contextlib.suppress(ValueError):  # a worker without a nanny cannot be restarted
                self._client.restart_workers(blocked, raise_for_error=False)

    def _wait_for_call(self, call: Coroutine[Any, Any, Any], addresses: list[str]) -> Any:
        """Dask would keep reconnecting to a dead worker, or wait forever for its task."""
        start_time, future = time.monotonic(), _compat.submit_coroutine(self._client, call)
        try:
            while not wait([future], LIVENESS_CHECK_SECONDS).done:
                self._check_alive(addresses)
                if time.monotonic() - start_time > self._timeout:
                    raise TimeoutError
            return future.result()
        except (OSError, KeyError) as error:
            raise JobAbortedError(
                f"A worker stopped responding during the job ({', '.join(addresses)})."
            ) from error
        finally:
            future.cancel()

    def _raise_root_cause(self, futures: list[Future]) -> None:
        """A worker may report a lost peer before that peer reports the underlying error."""
        for _ in range(int(LIVENESS_CHECK_SECONDS / CLIENT_POLL_SECONDS)):
            self._check_alive(self.addresses)
            errors = [future.exception() for future in futures if future.status == "error"]
            for error in errors:
                if not isinstance(error, JobAbortedError | KilledWorker):
                    raise error
            time.sleep(CLIENT_POLL_SECONDS)
        raise JobAbortedError(errors[0] if errors else "The job was cancelled, or its data lost.")

    def _find_pending_workers(self, addresses: list[str], start_time: float) -> list[str]:
        call = EnginePlugin.has_task_started, self._attempt_id
        has_started = self.call_plugins(*call, addresses=addresses)
        pending = [address for address in addresses if not has_started[address]]
        if pending and time.monotonic() - start_time > self._timeout:
            raise TallyboostError(
                f"Worker {pending[0]} did not start the job within {self._timeout:g} s (timeout). "
                "It may be running other tasks, or be paused by its memory limit."
            )
        return pending

    def _check_alive(self, addresses: list[str]) -> None:
        if lost := sorted(set(addresses) - set(self._client.nthreads())):
            raise JobAbortedError(f"Worker {lost[0]} was lost during the job.")
