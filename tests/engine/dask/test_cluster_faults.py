"""A failing job raises its cause promptly, and leaves the cluster usable."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.dataframe as dd
import distributed
import psutil
import pytest
from support import make_table, serialize_model, start_cpu_cluster, write_parquet_files

import tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client
from tallyboost.collective.backend import GpuInfo, should_use_nccl
from tallyboost.engine.dask.worker_plugin import EnginePlugin, get_plugin
from tallyboost.io import dask_dataframe

TABLE = make_table(20_000)
SHORT_JOB = {"n_estimators": 5, "device": "cpu"}
ENDLESS_JOB = {"n_estimators": 1_000_000, "device": "cpu"}


def assert_usable(client):
    model = tb.train(TABLE, "label", client=client, **SHORT_JOB)
    assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **SHORT_JOB))
    assert not any(client.run(lambda dask_worker: get_plugin(dask_worker).message_queues).values())


def test_worker_error_propagates_to_the_client(clusters, tmp_path):
    labels = [*TABLE["label"].to_pylist()[:-1], None]
    data = write_parquet_files(TABLE.set_column(6, "label", [labels]), tmp_path / "data")
    with pytest.raises(tb.TallyboostError, match=r"'label' of .*part-002.parquet .* null"):
        tb.train(data, "label", client=clusters(3), **SHORT_JOB)
    assert_usable(clusters(3))


def test_interrupt_releases_the_workers(clusters):
    def interrupt(state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tb.train(TABLE, "label", client=clusters(2), callbacks=[interrupt], **ENDLESS_JOB)
    assert_usable(clusters(2))


def test_concurrent_jobs_finish(clusters):
    client, depths = clusters(3), [2, 3, 4, 5]

    def train(depth, client):
        return serialize_model(
            tb.train(TABLE, "label", client=client, max_depth=depth, **SHORT_JOB)
        )

    address = client.scheduler.address
    with (
        distributed.Client(address, set_as_default=False) as other_client,
        ThreadPoolExecutor(4) as pool,
    ):
        concurrent_models = list(
            pool.map(train, depths, [client, client, other_client, other_client])
        )
    assert concurrent_models == [train(depth, None) for depth in depths]


def test_busy_worker_causes_a_timeout(clusters):
    client = clusters(2)
    started, release = (distributed.Event(name, client) for name in ("started", "release"))
    busy = client.submit(lambda: (started.set(), release.wait()), workers=[max(client.nthreads())])
    started.wait()
    with pytest.raises(tb.TallyboostError, match=r"waited 2 s|within 2 s"):
        tb.train(TABLE, "label", client=client, timeout=2, **SHORT_JOB)
    release.set()
    busy.result()
    assert_usable(client)


def test_workers_exchange_over_the_clusters_tls():
    with start_cpu_cluster(
        2, security=distributed.Security.temporary(), protocol="tls://"
    ) as client:
        assert_usable(client)
        assert all(address.startswith("tls://") for address in client.nthreads())
        assert all(client.run(lambda dask_worker: dask_worker.security.require_encryption).values())


def test_nccl_bypasses_encryption_only_on_request():
    one_host = [GpuInfo("a", "0", True), GpuInfo("a", "1", True)]
    two_hosts = [GpuInfo("a", "0", True), GpuInfo("b", "0", True)]
    assert should_use_nccl("auto", two_hosts, encrypted=False)
    assert should_use_nccl("auto", one_host, encrypted=True)
    assert not should_use_nccl("auto", two_hosts, encrypted=True)
    assert should_use_nccl("nccl", two_hosts, encrypted=True)
    assert not should_use_nccl("dask", two_hosts, encrypted=False)
    assert not should_use_nccl("auto", one_host[:1] * 2, encrypted=False)
    with pytest.raises(tb.TallyboostError, match="share a GPU"):
        should_use_nccl("nccl", one_host[:1] * 2, encrypted=False)


def test_local_cluster_listens_on_loopback_only():
    with open_local_client(workers=1) as client:
        assert tb.train(TABLE, "label", **SHORT_JOB).report["rows_per_worker"] == [20_000]
        assert client.run(lambda dask_worker: bool(get_plugin(dask_worker))).popitem()[1]
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def test_failed_predictions_leave_no_partial_output(clusters, tmp_path):
    table = make_table(120_000).append_column("shift", [[0.0] * 120_000])
    model = tb.train(table, "label", offset="shift", **SHORT_JOB)
    invalid = table.set_column(7, "shift", [[None] + [0.0] * 119_999])
    with pytest.raises(tb.TallyboostError, match="'shift'"):
        model.predict_to_parquet(invalid, tmp_path, client=clusters(3), device="cpu")
    assert_usable(clusters(3))
    assert not list(tmp_path.iterdir())


def test_a_task_can_run_a_job_on_its_own_cluster(clusters):
    def train(table):
        options = {"client": distributed.get_client(), "timeout": 30, "n_estimators": 2}
        return tb.train(table, "label", device="cpu", **options).report["rows_per_worker"]

    assert clusters(2).submit(train, TABLE.slice(0, 100)).result() == [100, 0]


def test_a_task_can_wait_for_a_dask_frame_on_its_only_thread(clusters):
    def train(table):
        frame = dd.from_pandas(table.to_pandas(), 2)
        options = {"client": distributed.get_client(), "n_estimators": 2}
        return tb.train(frame, "label", device="cpu", **options).report["rows_per_worker"]

    assert clusters(1).submit(train, TABLE.slice(0, 100)).result(120) == [100]


def test_abandon_attempt_races_with_task_exit():
    class ExitingQueue:
        """The task's thread clears the transport just after it is first read."""

        transports = iter([SimpleNamespace(uses_nccl=True)])
        transport = property(lambda self: next(self.transports, None))

    plugin = EnginePlugin()
    plugin.message_queues = {"job": ExitingQueue()}
    assert [plugin.abandon_attempt("job") for _ in range(3)] == ["nccl", None, None]
    assert not plugin.message_queues


def test_only_a_job_on_a_dask_frame_triggers_spilling(tmp_path):
    def force_spilling():
        dask_dataframe.SPILL_FRACTION = 0

    def get_spilled_keys():
        return client.run(lambda dask_worker: set(dask_worker.data.slow)).popitem()[1]

    with start_cpu_cluster(1, memory_limit="4GB") as client:
        client.run(force_spilling)
        user_data = client.scatter(b"the user's other data")
        for data in (write_parquet_files(TABLE, tmp_path / "data"), TABLE):
            tb.train(data, "label", client=client, **SHORT_JOB)
            assert not get_spilled_keys()
        frame = client.persist(dd.from_pandas(TABLE.to_pandas(), 2))
        tb.train(frame, "label", client=client, **SHORT_JOB)
        assert get_spilled_keys() and user_data.result() == b"the user's other data"
