"""Jobs on several GPU workers, which share a GPU if there is only one."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import distributed
import numpy as np
import pytest
from faults import inject_worker_loss
from linear_support import (
    DISTRIBUTED_CASES,
    FAULT_POINTS,
    ROLE_PARAMS,
    make_mixed_table,
    train_linear,
)
from support import (
    get_role_params,
    make_full_table,
    make_table,
    serialize_model,
    start_cpu_cluster,
    write_parquet_files,
)

import tallyboost as tb
from tallyboost.cli.local_cluster import count_gpus, open_local_client
from tallyboost.engine.events import Event
from tallyboost.optim import Optimizer, ParameterServer

pytestmark = pytest.mark.gpu
RANKER_PARAMS = {"group": "qid", "n_estimators": 4, "max_depth": 5, "device": "cuda"}
LINEAR_PARAMS = {"epochs": 4, "tolerance": 0, "timeout": 120, "device": "cuda"}


@contextmanager
def start_workers_on_one_gpu(count):
    """NCCL allows one rank on a GPU, unless each has a distinct NCCL_HOSTID."""
    with start_cpu_cluster(0) as client, ExitStack() as stack:
        for rank in range(count):
            environment = {
                "NCCL_HOSTID": f"host{rank}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
            }
            command = [sys.executable, "-m", "dask", "cuda", "worker", client.scheduler.address]
            command += [f"--name=w{rank}", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
            process = stack.enter_context(
                subprocess.Popen(
                    command, env={**os.environ, **environment, "CUDA_VISIBLE_DEVICES": "0"}
                )
            )
            stack.callback(process.terminate)
        client.wait_for_workers(count, timeout=120)
        yield client


def check_cluster(cluster, tmp_path):
    import cudf
    import dask_cudf

    table = make_table(60_000, 300, "ranking", missing=0.1)
    table = table.take(np.random.default_rng(0).permutation(60_000))
    data = write_parquet_files(table, tmp_path / "data", [100, 0, 31_000], row_group_size=7000)
    options = {"valid": data / "part-003.parquet", "timeout": 120, **RANKER_PARAMS}
    local_model = tb.train(data, "label", **options)
    assert local_model.report["rows_per_worker"] == [60_000]
    with cluster as client, client.as_current():
        frame = client.persist(dask_cudf.from_cudf(cudf.DataFrame.from_arrow(table), npartitions=8))
        distributed.wait(frame)
        for source, voting, collective in [
            (data, "off", "auto"),
            (data, "exact", "auto"),
            (frame, "auto", "auto"),
            (data, "exact", "dask"),
        ]:
            overrides = {"voting": voting, "collective": collective, "client": client}
            model = tb.train(source, "label", **overrides, **options)
            assert serialize_model(model) == serialize_model(local_model)
            assert (
                model.report["reader"] == "cudf"
                and sum(map(bool, model.report["rows_per_worker"])) > 1
            )
            assert model.report["collective"] == collective.replace("auto", "nccl")
        approximate = tb.train(data, "label", voting="approximate", client=client, **options)
        scores = [result.history["valid"]["ndcg@10"][-1] for result in (approximate, model)]
        assert scores[0] == pytest.approx(scores[1], abs=0.005)
        assert model.evaluate(options["valid"], client=client) == {"ndcg@10": scores[1]}


@pytest.mark.parametrize("count", [2, 4])
def test_workers_sharing_a_gpu_over_nccl_give_the_one_worker_model(tmp_path, count):
    pytest.importorskip("dask_cudf")
    check_cluster(start_workers_on_one_gpu(count), tmp_path)


def test_job_over_nccl_recovers_from_a_killed_worker(tmp_path):
    pytest.importorskip("dask_cudf")
    data = write_parquet_files(make_full_table(60_000, "ranking", features=70), tmp_path / "data")
    options = {**get_role_params("ranking"), "n_estimators": 8, "max_depth": 4, "device": "cuda"}
    options |= {"valid": data / "part-000.parquet", "timeout": 120}
    expected = serialize_model(tb.train(data, "label", **options))
    # The peers are inside an allreduce when it dies.
    point = Event.PAGES_PROCESSED, 20
    with start_workers_on_one_gpu(3) as client, inject_worker_loss(client, [1], point):
        model = tb.train(data, "label", client=client, gpu_memory="20MB", **options)
    assert model.report["recoveries"] == 1 and model.report["collective"] == "nccl"
    assert serialize_model(model) == expected
    # The lost worker had 5 of the 14 blocks, and queries that extend into two more.
    assert model.report["rows_read"] == 30_000


def test_two_gpus_give_the_one_worker_model(tmp_path):
    pytest.importorskip("dask_cudf")
    if count_gpus() < 2:
        pytest.skip("needs two GPUs")
    check_cluster(open_local_client(gpus=2), tmp_path)


@pytest.fixture(scope="module")
def three_workers():
    pytest.importorskip("dask_cudf")
    with start_workers_on_one_gpu(3) as client:
        yield client


def check_linear(client, data, options):
    local_model = train_linear(data, **options)
    for collective in ("nccl", "dask"):
        model = train_linear(data, client=client, collective=collective, **options)
        assert (model.report["device"], model.report["collective"]) == ("cuda", collective)
        assert sum(map(bool, model.report["rows_per_worker"])) > 1
        assert serialize_model(model) == serialize_model(local_model)
    return model


@pytest.mark.parametrize(("task", "params"), DISTRIBUTED_CASES)
def test_workers_give_the_one_worker_linear_model(three_workers, tmp_path, task, params):
    table = make_mixed_table(20_000, task)
    options = {**LINEAR_PARAMS, **ROLE_PARAMS, **params, "valid": table.slice(0, 5000)}
    check_linear(three_workers, write_parquet_files(table, tmp_path / "data", 5), options)


@pytest.mark.parametrize("budget", [{}, {"gpu_memory": "20MB", "host_memory": "20MB"}])
def test_workers_give_the_one_worker_model_of_dense_rows(three_workers, tmp_path, budget):
    data = write_parquet_files(make_table(1_000_000, 40, missing=0.1), tmp_path / "data", 5)
    model = check_linear(three_workers, data, LINEAR_PARAMS | budget)
    assert model.report["partitions"] > 400 and bool(model.report["bytes_on_disk"]) == bool(budget)


@pytest.mark.parametrize(("rank", "point"), FAULT_POINTS)
@pytest.mark.parametrize("sparse", [False, True])
def test_linear_job_over_nccl_recovers_from_a_killed_worker(tmp_path, sparse, rank, point):
    pytest.importorskip("dask_cudf")
    table, observed = make_mixed_table(20_000) if sparse else make_table(400_000, 40), []
    data = write_parquet_files(table, tmp_path / "data")
    options = LINEAR_PARAMS | (
        ROLE_PARAMS | {"optimizer": {"name": "sgd", "momentum": 0.5}} if sparse else {}
    )
    expected = serialize_model(train_linear(data, **options))
    with start_workers_on_one_gpu(3) as client, inject_worker_loss(client, [rank], point):
        model = train_linear(
            data, client=client, callbacks=lambda r: observed.append(r.round), **options
        )
    assert model.report["recoveries"] == 1 and model.report["collective"] == "nccl"
    assert observed == [1, 2, 3, 4] and serialize_model(model) == expected


def test_an_actor_keeps_its_parameters_on_the_gpu(three_workers, tmp_path):
    import cupy

    def push(server):
        server.push({"w": cupy.arange(4.0)}).result()

    client, optimizer = three_workers, Optimizer(cupy.ones(4), "adam")
    workers = list(client.nthreads())
    with client.as_current():
        for address in workers[:2]:  # the second resumes from the first's checkpoint
            server = client.submit(
                ParameterServer, actor=True, workers=[address], pure=False
            ).result()
            server.add("w", cupy.ones(4), "adam").result()
            if address != workers[0]:
                server.restore(tmp_path / "state").result()
            client.gather([client.submit(push, server, workers=[w], pure=False) for w in workers])
            server.checkpoint(tmp_path / "state").result()
        pulled = server.pull().result()["w"]
    for _ in range(6):
        optimizer.step(cupy.arange(4.0))
    assert pulled.get().tobytes() == optimizer.weights.get().tobytes()
