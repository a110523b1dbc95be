"""The engine's uses of APIs that distributed does not document.

tests/engine/dask/test_dask_compat.py has a contract test for each function.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from dask.typing import Key
from distributed import Client, Lock, Worker
from distributed.comm import Comm, connect


def get_thread_count(worker: Worker) -> int:
    """Return the size of `worker`'s thread pool."""
    return worker.state.nthreads


def get_memory_limit(worker: Worker) -> int | None:
    """Return `worker`'s memory limit in bytes, if it has one."""
    return worker.memory_manager.memory_limit


def requires_encryption(worker: Worker) -> bool:
    """Return whether `worker` rejects unencrypted connections."""
    return bool(worker.security.require_encryption)


def create_cancellation_check(worker: Worker) -> Callable[[], bool]:
    """Return a predicate: is the calling thread's task cancelled, or `worker` closing?"""
    # Dask never interrupts a running task. It only changes the task's state.
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled" or worker.status.name.startswith("clos")


def submit_coroutine[Result](
    node: Client | Worker, coroutine: Coroutine[Any, Any, Result]
) -> Future[Result]:
    """Schedule `coroutine` on the event loop of `node`, from another thread."""
    loop: Any = node.loop
    return asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop)


def get_rpc_handlers(worker: Worker) -> dict[str, Callable[..., Any]]:
    """Return `worker`'s mutable table of handlers, by the "op" of a message."""
    return worker.handlers


async def call_rpc_handler(worker: Worker, address: str, operation: str, **arguments: Any) -> Any:
    """Call the handler of `operation` at `address`, through `worker`'s connection pool."""
    return await getattr(worker.rpc(address), operation)(**arguments)


async def connect_to_peer(worker: Worker, address: str) -> Comm:
    """Open a dedicated connection to `address`, with `worker`'s TLS configuration."""
    return await connect(address, **worker.connection_args)


async def locate_key(worker: Worker, key: Key) -> list[str]:
    """Return the addresses that store `key`, according to `worker`'s scheduler."""
    return list((await worker.scheduler.who_has(keys=[key]))[key])


def read_without_unspilling(worker: Worker, key: Key) -> Any:
    """Return `worker.data[key]`. A spilled value stays on disk, so it is not written again."""
    spilled = getattr(worker.data, "slow", {})
    return (spilled if key in spilled else worker.data)[key]


@contextmanager
def acquire_cluster_lock(client: Client, name: str) -> Iterator[None]:
    """Acquire the lock `name` on the scheduler of `client`, which need not be the current one."""
    lock = Lock(name, scheduler_rpc=client.scheduler, loop=client.loop)
    try:
        with lock:
            yield
    finally:
        # Otherwise an interrupted request would have its lease renewed forever once granted.
        if client.loop and (renewal := getattr(lock, "refresh_callback", None)):
            client.loop.add_callback(renewal.stop)
