"""A job: one function that every worker runs, with a device and a communicator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tallyboost.collective.backend import should_use_nccl
from tallyboost.collective.communicator import Communicator, Transport
from tallyboost.devices import Device, get_gpu_error, open_device
from tallyboost.devices.kernel import observe_first_compile
from tallyboost.engine import events
from tallyboost.engine.events import Event
from tallyboost.engine.store.page_store import PageStore
from tallyboost.exceptions import TallyboostError
from tallyboost.io.sharding import Shard
from tallyboost.params.definitions import Params
from tallyboost.process_settings import set_environment_default

WorkerFunction = Callable[[Device, Communicator, list[Shard]], Any]
MessageListener = Callable[[Any], bool]  # receives a worker's message; True requests a stop
COMPILING_MESSAGE = "compiling kernels, which later runs will reuse"


@dataclass(frozen=True)
class Job:
    """`worker_function` and `params` are sent to the workers. The callbacks run on the client."""

    worker_function: WorkerFunction
    params: Params
    get_progress: Callable[[], int] = int  # counts the steps that a retry does not repeat
    can_reuse_pages: Callable[[], bool] = bool  # whether a retry can use the retained pages
    on_worker_loss: Callable[[], Any] = bool  # called before each retry

    def run_on_worker(self, transport: Transport, shards: list[Shard]) -> Any:
        """Return `worker_function`'s result for `shards`, reaching peers through `transport`."""
        events.emit(Event.JOB_STARTED, transport)
        communicator = Communicator(transport)
        notify_client = functools.partial(transport.send_to_client, COMPILING_MESSAGE)
        with self._open_device(communicator) as device, observe_first_compile(notify_client):
            try:
                return self.worker_function(device, communicator, shards)
            except MemoryError as error:
                raise TallyboostError(
                    f"A worker ran out of memory ({error}). If other processes use its memory, "
                    "set gpu_memory and host_memory to the amounts that are free."
                ) from None

    @contextmanager
    def _open_device(self, communicator: Communicator) -> Iterator[Device]:
        transport, device_type = communicator.transport, self.params.device
        if device_type == "auto":  # the same on all ranks, or gradients differ in the last bit
            device_type = "cpu" if any(communicator.all_gather(get_gpu_error())) else "cuda"
        with ExitStack() as stack:
            if not isinstance(transport, LocalTransport):
                # Idle GNU OpenMP threads spin for milliseconds, on the cores that Dask's comms
                # need. The library reads this as it loads, at the first threaded kernel.
                stack.enter_context(set_environment_default("GOMP_SPINCOUNT", "5000"))
            thread_count = self.params.n_jobs or transport.thread_count
            communicator.device = stack.enter_context(open_device(device_type, thread_count))
            if device_type == "cuda" and transport.world_size > 1:
                from tallyboost.collective.nccl import NcclBackend, get_gpu_info

                gpus = communicator.all_gather(get_gpu_info())
                uuids = [gpu.gpu_uuid for gpu in gpus]
                transport.workers_per_gpu = uuids.count(uuids[transport.rank])
                if should_use_nccl(self.params.collective, gpus, transport.is_encrypted):
                    transport.uses_nccl = True
                    communicator.nccl = NcclBackend(communicator)
                    stack.callback(communicator.nccl.close)
            yield communicator.device
            if communicator.nccl:  # a barrier: closing NCCL would abort a peer's last allreduce
                communicator.all_gather(None)


class LocalTransport:
    """The `Transport` of a job whose only worker is the client's process."""

    rank, world_size, is_encrypted, is_single_host = 0, 1, False, True
    thread_count: int | None = None
    memory_limit: int | None = None
    workers_per_host = workers_per_gpu = 1
    local_directory: str | None = None
    store: PageStore | None = None
    uses_nccl = False

    def __init__(self, listener: MessageListener) -> None:
        self._listener, self._is_stop_requested = listener, False

    def send(self, rank: int, tag: int, message: Any) -> int:
        raise AssertionError("a local job has no peers")

    def receive(self, rank: int, tag: int) -> Any:
        raise AssertionError("a local job has no peers")

    def check_aborted(self, waiting_since: float | None = None) -> None:
        """A local job cannot be aborted."""

    def send_to_client(self, message: Any) -> None:
        self._is_stop_requested |= self._listener(message)

    def is_stop_requested(self) -> bool:
        return self._is_stop_requested
