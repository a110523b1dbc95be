"""The dummy credentials, data and helpers of the loopback S3 server in conftest.py."""

import io
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
from support import make_table

KEY, SECRET, TOKEN = "dummy-key-5e1f", "dummy/secret-77c0", "dummy-token-90ab"
TABLE = make_table(12_000, missing=0.1).append_column("day", [np.arange(12_000) // 4000])


@contextmanager
def run_server(server):
    """Serve on a thread, and yield the address."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def upload_table(store, path, table, **options):
    """Write `table` as Parquet, and return its size in bytes."""
    pq.write_table(table, buffer := io.BytesIO(), **options)
    store.filesystem.pipe(path, buffer.getvalue())
    return buffer.tell()
