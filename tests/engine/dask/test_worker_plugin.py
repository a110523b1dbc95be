"""Registration and teardown of the worker plugin."""

from support import make_table, start_cpu_cluster

import tallyboost as tb
from tallyboost.engine.dask.worker_plugin import DELIVER_OPERATION, EnginePlugin, get_plugin

OPTIONS = {"n_estimators": 1, "device": "cpu", "timeout": 120}


def test_plugin_is_registered_once_and_reaches_new_workers(monkeypatch):
    def train():
        model = tb.train(make_table(100), "label", client=client, **OPTIONS)
        return len(model.report["rows_per_worker"]), model.report["recoveries"]

    with start_cpu_cluster(1, processes=False, protocol="tcp://") as client:
        (worker,) = client.cluster.workers.values()
        assert train() == (1, 0)
        plugin = get_plugin(worker)
        client.cluster.scale(2)
        client.wait_for_workers(2)
        assert train() == (2, 0) and get_plugin(worker) is plugin
        with monkeypatch.context() as patch:
            patch.setattr(client, "register_plugin", None)
            assert train() == (2, 0)
        client.unregister_worker_plugin(EnginePlugin.name)
        assert get_plugin(worker) is None and DELIVER_OPERATION not in worker.handlers
        assert train() == (2, 0)
