"""Contract tests of the private fsspec and distributed APIs in io/_compat.py."""

import gc
import weakref

from fsspec.spec import AbstractBufferedFile

from tallyboost.io._compat import evict_worker_key, release_cache_on_close


class Buffer(bytearray):
    """Unlike bytes, it supports weak references."""


class ZeroFile(AbstractBufferedFile):
    def __init__(self):
        self.references = []
        super().__init__(None, "zeros", block_size=100, cache_type="blockcache", size=1000)

    def _fetch_range(self, start, end):
        self.references.append(weakref.ref(buffer := Buffer(end - start)))
        return buffer


def test_fsspec_cache_blocks_are_freed_without_garbage_collection():
    gc.disable()
    try:
        with release_cache_on_close(ZeroFile()) as file:
            assert file.read(50) == bytes(50)
            assert file.references and all(reference() for reference in file.references)
        assert file.closed and not any(reference() for reference in file.references)
    finally:
        gc.enable()


def test_a_worker_evicts_each_result_once_and_can_reload_it(clusters):
    def evict_all_keys(dask_worker):
        count = 0
        while evict_worker_key(dask_worker):
            count += 1
        return count

    client = clusters(2)
    client.run(evict_all_keys)
    futures = client.map(bytes, [1000, 2000, 3000], pure=False)
    expected = client.gather(futures)
    assert sum(client.run(evict_all_keys).values()) == 3
    assert sum(client.run(evict_all_keys).values()) == 0
    assert client.gather(futures) == expected
