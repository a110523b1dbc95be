"""Contracts of the undocumented APIs of distributed that engine/dask/_compat.py uses."""

import asyncio
import threading
import time

import distributed
import pytest
from support import start_cpu_cluster

from tallyboost.engine.dask import _compat


@pytest.fixture(scope="module")
def client():
    """The workers are in this process, so that tests can inspect them."""
    options = {"processes": False, "protocol": "tls://", "threads_per_worker": 2}
    with start_cpu_cluster(2, security=distributed.Security.temporary(), **options) as client:
        yield client


@pytest.fixture
def workers(client):
    return list(client.cluster.workers.values())


def run_coroutine(node, coroutine):
    return _compat.submit_coroutine(node, coroutine).result(30)


def wait_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_worker_resources_and_encryption(workers):
    assert _compat.get_thread_count(workers[0]) == 2
    assert 0 < _compat.get_memory_limit(workers[0]) <= distributed.system.MEMORY_LIMIT
    assert _compat.requires_encryption(workers[0])


def test_coroutines_run_on_the_event_loop(client, workers):
    async def get_loop():
        return asyncio.get_running_loop()

    for node in (client, workers[0]):
        assert run_coroutine(node, get_loop()).is_running()


def test_running_task_detects_its_cancellation(client):
    def wait_for_cancellation():
        is_cancelled = _compat.create_cancellation_check(distributed.get_worker())
        assert not is_cancelled()
        distributed.Event("started").set()
        wait_until(is_cancelled)
        distributed.Event("cancelled").set()

    future = client.submit(wait_for_cancellation)
    assert distributed.Event("started", client).wait(30)
    client.cancel(future)
    assert distributed.Event("cancelled", client).wait(30)


def test_cancellation_check_detects_a_closing_worker():
    def store_check():
        worker = distributed.get_worker()
        worker.is_cancelled = _compat.create_cancellation_check(worker)

    with start_cpu_cluster(1, processes=False, protocol="tcp://") as client:
        (worker,) = client.cluster.workers.values()
        client.submit(store_check).result()
        assert not worker.is_cancelled()
    assert worker.is_cancelled()


def test_added_handler_serves_pooled_and_dedicated_connections(workers):
    sender, receiver = workers
    received = []

    def record_value(value):
        received.append(value)
        return -value

    async def send_without_reply():
        comm = await _compat.connect_to_peer(sender, receiver.address)
        await comm.write({"op": "record_value", "reply": False, "value": 2})
        await comm.close()

    _compat.get_rpc_handlers(receiver)["record_value"] = record_value
    call = _compat.call_rpc_handler(sender, receiver.address, "record_value", value=1)
    assert run_coroutine(sender, call) == -1
    run_coroutine(sender, send_without_reply())
    wait_until(lambda: received == [1, 2])


def test_spilled_key_is_located_and_read_without_unspilling(client, workers):
    owner, peer = workers
    future = client.scatter(b"value", workers=[owner.address])
    assert run_coroutine(peer, _compat.locate_key(peer, future.key)) == [owner.address]
    assert _compat.read_without_unspilling(owner, future.key) == b"value"
    while future.key in owner.data.fast:
        owner.data.evict()
    assert _compat.read_without_unspilling(owner, future.key) == b"value"
    assert future.key not in owner.data.fast


def test_cluster_lock_is_exclusive_and_stops_its_lease_renewal(client, monkeypatch):
    locks, acquired = [], threading.Event()

    def create_lock(*args, **options):
        locks.append(distributed.Lock(*args, **options))
        return locks[-1]

    def acquire_lock():
        with _compat.acquire_cluster_lock(client, "contract"):
            acquired.set()

    monkeypatch.setattr(_compat, "Lock", create_lock)
    with _compat.acquire_cluster_lock(client, "contract"):
        (thread := threading.Thread(target=acquire_lock)).start()
        assert not acquired.wait(0.3) and locks[0].refresh_callback.is_running()
    thread.join()
    assert acquired.is_set()
    wait_until(lambda: not any(lock.refresh_callback.is_running() for lock in locks))
