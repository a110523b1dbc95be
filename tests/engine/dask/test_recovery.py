"""Losing a worker at any fault point of a job leaves the model unchanged."""

import shutil
import threading
import time

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
from faults import inject_worker_loss
from support import (
    get_role_params,
    make_full_table,
    serialize_model,
    start_cpu_cluster,
    write_parquet_files,
)

import tallyboost as tb
from tallyboost.engine import events
from tallyboost.engine.dask import supervisor
from tallyboost.engine.dask.worker_plugin import EnginePlugin, get_plugin
from tallyboost.engine.events import Event
from tallyboost.engine.store.page_store import PageStore

TABLE = make_full_table(20_000, "ranking")
SHUFFLED = TABLE.take(np.random.default_rng(0).permutation(20_000))
OPTIONS = {"n_estimators": 12, "device": "cpu", "timeout": 60, "subsample": 0.8, "max_bin": 32}
OPTIONS |= {
    "valid": TABLE.slice(0, 9000),
    "early_stopping_rounds": 50,
    **get_role_params("ranking"),
}
DURING_TRAINING = Event.TREES_GROWN, 5


@pytest.fixture(scope="module")
def client():
    # Otherwise the cluster removes a worker that is down again 15 s after a loss.
    config = {"distributed.deploy.lost-worker-timeout": "1h"}
    with dask.config.set(config), start_cpu_cluster(2) as client:
        yield client


def count_page_stores(client):
    return sum(client.run(lambda dask_worker: len(get_plugin(dask_worker).page_stores)).values())


def check_recovery(client, data, ranks, point, action="kill", options=OPTIONS, **overrides):
    observed = []
    with inject_worker_loss(client, ranks, point, action):
        callbacks = [lambda state: observed.append(state.round)]
        model = tb.train(data, "label", client=client, callbacks=callbacks, **options, **overrides)
    assert model.report["recoveries"] >= 1 and observed == list(range(1, 13))
    assert serialize_model(model) == serialize_model(tb.train(data, "label", **options))
    assert not count_page_stores(client)
    return model.report


@pytest.mark.parametrize(
    ("ranks", "point"),
    [
        ([1], (Event.BLOCK_READ, 1)),
        ([1], (Event.ENTRIES_AGGREGATED, 2)),
        ([0], (Event.ROWS_SHUFFLED, 2)),
        ([1], (Event.DATASET_BINNED, 1)),
        ([1], (Event.SPLITS_REDUCED, 40)),
        ([0], (Event.ROUND_SCORED, 3)),
        ([0, 1], DURING_TRAINING),
        ([0], (Event.TRAINING_FINISHED, 1)),
    ],
)
def test_recovery_gives_an_identical_model_and_reports_each_round_once(
    client, tmp_path, ranks, point
):
    client.wait_for_workers(2)
    check_recovery(client, write_parquet_files(TABLE, tmp_path / "data"), ranks, point)


@pytest.mark.parametrize("task", ["multiclass", "ranking"])
def test_surviving_workers_reuse_their_pages(client, tmp_path, task):
    client.wait_for_workers(2)
    table, options = make_full_table(20_000, task), {**OPTIONS, "position": None, "group": None}
    options |= {**get_role_params(task), "valid": table.slice(0, 9000)}
    data = write_parquet_files(table, tmp_path / "data")
    report = check_recovery(client, data, [0], DURING_TRAINING, options=options, host_memory="2MB")
    assert report["bytes_on_disk"] and report["rows_read"] <= (
        15_000 if options["group"] else 10_000
    )


@pytest.mark.parametrize("memory", [None, "2MB"])
def test_noncontiguous_queries_of_a_retired_worker_are_reassigned(tmp_path, memory):
    with start_cpu_cluster(3) as client:
        data = write_parquet_files(SHUFFLED, tmp_path / "data")
        report = check_recovery(client, data, [1], DURING_TRAINING, "retire", host_memory=memory)
    assert len(report["rows_per_worker"]) == 2 and sum(report["rows_per_worker"]) == 20_000


@pytest.mark.parametrize("point", [(Event.BLOCK_READ, 1), DURING_TRAINING])
def test_lost_partitions_are_recomputed(client, tmp_path, point):
    client.wait_for_workers(2)
    frame = client.persist(dd.read_parquet(write_parquet_files(TABLE, tmp_path / "data", 4)))
    with inject_worker_loss(client, [1], point):
        model = tb.train(frame, "label", client=client, **OPTIONS)
    assert model.report["recoveries"] >= 1
    assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **OPTIONS))


def test_failure_to_recompute_a_partition_is_propagated(client, tmp_path):
    client.wait_for_workers(2)
    data = write_parquet_files(TABLE, tmp_path / "data", 4)
    frame = client.persist(dd.read_parquet(data))
    with client.as_current():
        distributed.wait(frame)
    shutil.rmtree(data)
    with inject_worker_loss(client, [1], DURING_TRAINING), pytest.raises(FileNotFoundError):
        tb.train(frame, "label", client=client, **OPTIONS)


def test_worker_loss_during_scatter(client, monkeypatch):
    client.wait_for_workers(2)
    scatter, calls = client.scatter, []

    def restart_then_scatter(*args, workers, **options):
        calls.append(workers)
        if len(calls) == 2:
            client.restart_workers(calls[0])
        return scatter(*args, workers=workers, **options)

    monkeypatch.setattr(client, "scatter", restart_then_scatter)
    model = tb.train(TABLE, "label", client=client, **OPTIONS)
    assert model.report["recoveries"] == 1
    assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **OPTIONS))


def test_evaluation_recovers_from_worker_loss(client):
    model = tb.train(TABLE, "label", **OPTIONS)
    client.wait_for_workers(2)
    with inject_worker_loss(client, [0], (Event.BLOCK_READ, 1)):
        actual = model.evaluate(TABLE, client=client, device="cpu")
    assert actual == model.evaluate(TABLE, device="cpu")


def test_worker_blocked_in_nccl_is_restarted(client, monkeypatch):
    def block_in_nccl():
        events.subscribe(Event.JOB_STARTED, lambda transport: setattr(transport, "uses_nccl", True))
        events.subscribe(Event.LEARNER_INITIALIZED, lambda: threading.Event().wait())

    client.wait_for_workers(2)
    monkeypatch.setattr(supervisor, "EXIT_TIMEOUT_SECONDS", 2)
    blocked = min(client.nthreads())
    client.run(block_in_nccl, workers=[blocked])
    with inject_worker_loss(client, [1], (Event.LEARNER_INITIALIZED, 1)):
        model = tb.train(TABLE, "label", client=client, **OPTIONS)
    assert blocked not in client.nthreads()
    assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **OPTIONS))


def test_pages_freed_after_transfer_are_reloaded(client, tmp_path):
    def free_after_next_transfer(dask_worker):
        def free_page_store(attempt_id):
            events.unsubscribe(Event.PAGE_STORE_TRANSFERRED, free_page_store)
            get_plugin(dask_worker).free_page_stores([attempt_id])

        events.subscribe(Event.PAGE_STORE_TRANSFERRED, free_page_store)

    client.wait_for_workers(2)
    client.run(free_after_next_transfer, workers=[max(client.nthreads())])
    report = check_recovery(
        client, write_parquet_files(TABLE, tmp_path / "data"), [0], DURING_TRAINING
    )
    assert report["recoveries"] == 2


def test_page_store_is_freed_when_its_lease_expires(client):
    def retain_page_store(dask_worker):
        plugin = get_plugin(dask_worker)
        plugin.retain_page_store("orphan", PageStore(None, None, False), lease_seconds=0.2)
        return len(plugin.page_stores)

    client.register_plugin(EnginePlugin())
    assert set(client.run(retain_page_store).values()) == {1}
    deadline = time.monotonic() + 30
    while count_page_stores(client):
        assert time.monotonic() < deadline


def test_attempts_are_bounded():
    preload = """
import os
from tallyboost.engine import events
events.subscribe(events.Event.BLOCK_READ, lambda: os._exit(1))
"""
    with (
        start_cpu_cluster(1, preload=[preload]) as client,
        pytest.raises(tb.TallyboostError, match=r"failed after 3 attempts.*orker"),
    ):
        tb.train(TABLE, "label", client=client, **OPTIONS)
