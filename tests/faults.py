"""Blocks workers at a named event of a job, and has the client kill or retire them there."""

import itertools
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import distributed

from tallyboost.engine import events


@contextmanager
def inject_worker_loss(client, ranks, point, action="kill"):
    """`point` is an `Event` and its occurrence, from 1. `action` is "kill" or "retire"."""
    name, addresses = uuid.uuid4().hex, [sorted(client.nthreads())[rank] for rank in ranks]
    event, occurrence = point

    def subscribe_worker(dask_worker):
        counter = itertools.count(1)

        def block_worker(*args):
            if next(counter) == occurrence:
                distributed.Event(f"{name} {dask_worker.address}").set()
                if action == "kill":
                    threading.Event().wait()
                distributed.Event(f"{name} retiring").wait()

        events.subscribe(event, block_worker)
        return os.getpid()

    def remove_workers():
        for address in addresses:
            assert distributed.Event(f"{name} {address}", client).wait(240)
        if action == "kill":
            for pid in pids.values():
                os.kill(pid, signal.SIGKILL)
        else:
            client.retire_workers(addresses, close_workers=True)
            distributed.Event(f"{name} retiring", client).set()

    pids = client.run(subscribe_worker, workers=addresses)
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(remove_workers)
        yield
        removal.result()
