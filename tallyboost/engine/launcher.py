"""Starts a job in this process or on a cluster. Dask is imported only for a cluster."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tallyboost.engine.job import Job, LocalTransport, MessageListener
from tallyboost.io.sharding import assign_shards
from tallyboost.io.source import DataSource

if TYPE_CHECKING:
    from distributed import Client


def resolve_client(client: Client | None) -> Client | None:
    """Return `client`, else Dask's current client, else None."""
    if client is None and "distributed" not in sys.modules:
        return None
    from tallyboost.engine.dask.runner import resolve_dask_client

    return resolve_dask_client(client)


def run_job(
    job: Job,
    datasets: Sequence[DataSource],
    feature_count: int,
    client: Client | None,
    listener: MessageListener = lambda message: False,
) -> tuple[list[Any], int]:
    """Shard `datasets` and run `job` on the workers of `client`, or else in this process.

    `feature_count` sizes the blocks, and `listener` receives the messages of rank 0.
    Returns the workers' results in rank order, and the recovery count.
    """
    if client is not None:
        from tallyboost.engine.dask.runner import ClusterRunner

        return ClusterRunner(job, datasets, feature_count, client, listener).run_job()
    shards = [assign_shards(dataset, feature_count, [None])[0] for dataset in datasets]
    transport = LocalTransport(listener)
    try:
        return [job.run_on_worker(transport, shards)], 0
    finally:
        if transport.store:
            transport.store.close()
