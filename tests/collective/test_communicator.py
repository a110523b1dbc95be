"""The communication pattern. Workers are threads, so that there can be many."""

import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tallyboost.collective.communicator import Communicator
from tallyboost.devices import open_device


class QueueTransport:
    def __init__(self, rank, size, queues):
        self.rank, self.world_size, self._queues = rank, size, queues

    def send(self, rank, tag, message):
        payload = pickle.dumps(message)
        self._queues[self.rank, rank].put((tag, payload))
        return len(payload)

    def receive(self, rank, tag):
        received_tag, payload = self._queues[rank, self.rank].get()
        if isinstance(payload, Exception):
            raise payload
        assert received_tag == tag
        return pickle.loads(payload)


def run_allreduce(device_type, arrays):
    """Return each worker's result, and each worker's bytes sent."""
    size = len(arrays)
    queues = {pair: queue.Queue() for pair in np.ndindex(size, size)}

    def run_worker(rank):
        communicator = Communicator(QueueTransport(rank, size, queues))
        try:
            with open_device(device_type, 1) as communicator.device:
                values = communicator.device.xp.array(arrays[rank])
                communicator.allreduce(values)
                return communicator.device.to_host(values), communicator.bytes_sent
        except Exception as error:
            for other in range(size):
                queues[rank, other].put((None, error))
            raise

    with ThreadPoolExecutor(size) as pool:
        return zip(*pool.map(run_worker, range(size)), strict=True)


@pytest.mark.parametrize("length", [0, 3, 200_001])
@pytest.mark.parametrize("world_size", [2, 3, 11, 16, 18])
def test_every_worker_gets_the_same_sum(device_type, world_size, length):
    random = np.random.default_rng(0)
    integers = random.integers(-(2**57), 2**57, (world_size, length))
    for result in next(run_allreduce(device_type, integers)):
        np.testing.assert_array_equal(result, integers.sum(axis=0))
    first, *others = next(run_allreduce(device_type, integers / 7))
    np.testing.assert_allclose(first, (integers / 7).sum(axis=0), atol=2**10)
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize("world_size", [2, 8, 64])
def test_traffic_depends_on_bit_width_and_not_on_world_size(world_size):
    # Shards of the same rows, so the sums need 16 bits for any world size.
    values = np.random.default_rng(0).integers(0, 2**15 // world_size, (world_size, 400_000))
    _, bytes_sent = run_allreduce("cpu", values)
    assert max(bytes_sent) < 2 * 400_000 * 2 and max(bytes_sent) < 1.01 * min(bytes_sent)
