"""The page, the JSON and the Prometheus metrics of real jobs on real clusters."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore
from urllib.parse import urljoin

import dask
import psutil
import pytest
from browser import open_browser_page
from faults import inject_worker_loss
from prometheus_client.parser import text_string_to_metric_families
from support import make_table, serialize_model, start_cpu_cluster

import tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client
from tallyboost.engine.events import Event
from tallyboost.monitor import job_registry

HOSTILE_NAME = '<img src=x onerror="window.ran=1">$$x$$\\\n'
ESCAPED_NAME = HOSTILE_NAME.replace("\n", "\\n")
TABLE = make_table(10_000)
HOSTILE_TABLE = TABLE.rename_columns({"f0": HOSTILE_NAME, "label": f"y{HOSTILE_NAME}"})
OPTIONS = {"n_estimators": 12, "max_depth": 3, "device": "cpu"}
IN_PROCESS = {"processes": False, "protocol": "tcp"}


@pytest.fixture(scope="module")
def client():
    with start_cpu_cluster(2) as client:
        yield client


def fetch_text(client, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urljoin(client.dashboard_link, path)) as response:
        return response.read().decode()


def fetch_jobs(client, path="tallyboost.json"):
    return json.loads(fetch_text(client, path))["jobs"]


def test_page_updates_the_curve_and_escapes_names(client):
    client.register_plugin(job_registry.JobRegistry())
    resume, page_errors = Semaphore(0), []

    def pause_training(round_info):
        if round_info.round in (3, 9):
            assert resume.acquire(timeout=120)

    def wait_for_curve_end(round_number):
        sources = "[...Bokeh.documents[0].all_models].filter(model => model.name == 'curve')"
        page.wait_for_function(f"{sources}.at(-1)?.data.x.at(-1) == {round_number}")

    with open_browser_page() as page, ThreadPoolExecutor(1) as pool:
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(urljoin(client.dashboard_link, "workers"))
        page.get_by_role("link", name="Tallyboost").click()
        page.get_by_text("No jobs yet").wait_for()
        page_errors.clear()  # raised by Dask's workers page
        options = {"valid": {HOSTILE_NAME: HOSTILE_TABLE}, "callbacks": [pause_training], **OPTIONS}
        job = pool.submit(tb.train, HOSTILE_TABLE, f"y{HOSTILE_NAME}", client=client, **options)
        try:
            for round_number in (3, 9):
                wait_for_curve_end(round_number)
                page.get_by_text(f"{round_number} of 12").wait_for()
                resume.release()
        finally:
            resume.release(2)
        model = job.result()
        wait_for_curve_end(12)
        page.locator(".badge.finished").wait_for()
        assert page.locator("h1").inner_text().startswith(f"y{ESCAPED_NAME}")
        assert page.locator("td").first.inner_text() == ESCAPED_NAME
        last_loss = f"{model.history[HOSTILE_NAME]['logloss'][-1]:.5g}"
        legend = " ".join(page.locator("h2").first.inner_text().split())
        assert f"training {last_loss} {ESCAPED_NAME} {last_loss}" in legend
        assert page.locator(".workers tr").count() == 3
        assert not page.locator(".content img").count() and not page.evaluate("window.ran")
        assert not page_errors


def test_json_and_prometheus_report_job_metrics(client):
    options = {"valid": make_table(900, seed=1), "early_stopping_rounds": 3, "voting": "exact"}
    options |= OPTIONS | {"n_estimators": 200, "learning_rate": 0.9}
    options["valid"] = options["valid"].rename_columns({"f0": HOSTILE_NAME})
    model = tb.train(TABLE.rename_columns({"f0": HOSTILE_NAME}), "label", client=client, **options)
    job, losses = fetch_jobs(client)[0], model.history["valid"]["logloss"]
    assert (job["phase"], job["round"], job["rounds"]) == ("finished", len(losses), 200)
    assert job["best"]["round"] == model.best_iteration + 1
    training, valid = job["curves"]
    assert valid["values"] == losses and training["rounds"][-1] <= len(losses)
    assert [worker["rows"] for worker in job["workers"]] == model.report["rows_per_worker"]
    assert sum(w["pages"]["host"] for w in job["workers"]) == model.report["bytes_on_host"]
    assert job["bytes_sent"] >= model.report["bytes_exchanged"] > 0
    for worker in job["workers"]:
        assert set(worker["seconds"]) == {"sketch", "bin", "train", "exchange"}
    gauges = {}
    for family in text_string_to_metric_families(fetch_text(client, "metrics")):
        for sample in family.samples:
            if sample.labels.pop("job_id", None) == job["id"]:
                gauges[sample.name, *sorted(sample.labels.values())] = sample.value
    assert gauges["tallyboost_round",] == len(losses)
    assert gauges["tallyboost_score", "logloss", "valid", "validation"] == losses[-1]
    assert (
        gauges["tallyboost_feature_importance_ratio", ESCAPED_NAME]
        == job["top_features"][0]["share"]
    )
    assert gauges["tallyboost_worker_rows", job["workers"][1]["address"]] == 5000


def test_bytes_saved_by_voting_are_counted(client):
    """Without early stopping, since workers keep training until the stop request reaches them."""
    tb.train(TABLE, "label", client=client, voting="exact", **OPTIONS)
    job = fetch_jobs(client)[0]
    assert 0 < job["bytes_with_voting"] < job["bytes_without_voting"]


def test_linear_job_is_reported(client):
    options = {"learner": "linear", "epochs": 3, "valid": TABLE, "device": "cpu"}
    model = tb.train(TABLE, "label", client=client, **options)
    job = fetch_jobs(client)[0]
    training, valid = job["curves"]
    assert (job["phase"], job["round"], job["objective"]) == ("finished", 3, model.objective)
    assert training["rounds"] == [1, 2, 3]
    assert training["values"] == pytest.approx(valid["values"], rel=0.01)
    assert job["top_features"][0]["name"] == "f0" and "f0" in model._repr_html_()
    assert [worker["rows"] for worker in job["workers"]] == model.report["rows_per_worker"]
    assert all(worker["seconds"]["train"] and worker["pages"]["host"] for worker in job["workers"])


def test_failure_is_reported_without_its_message(client):
    def raise_error(round_info):
        raise OSError("s3://key:secret@bucket")

    with pytest.raises(OSError, match="secret"):
        tb.train(TABLE, "label", client=client, callbacks=[raise_error], **OPTIONS)
    assert (fetch_jobs(client)[0]["phase"], fetch_jobs(client)[0]["error"]) == ("failed", "OSError")
    assert "secret" not in fetch_text(client, "tallyboost.json") + fetch_text(client, "metrics")


def test_job_history_is_bounded_and_dashboard_can_be_disabled(client, monkeypatch):
    monkeypatch.setattr(job_registry, "MAX_ENDED_JOBS", 2)  # the scheduler is in this process
    for rounds in (1, 2, 3):
        tb.train(TABLE, "label", client=client, **OPTIONS | {"n_estimators": rounds})
    with dask.config.set({"tallyboost.dashboard": False}):
        assert not tb.train(TABLE, "label", client=client, **OPTIONS).report["training_scores"]
    assert [job["round"] for job in fetch_jobs(client)] == [3, 2]


def test_monitoring_failure_on_one_worker_blocks_no_other(client):
    def set_monitoring_broken(is_broken):
        from tallyboost.engine.trees import training_metrics
        from tallyboost.monitor import worker_metrics

        if is_broken:
            training_metrics._LocalSumEvaluator.evaluate_async = None
            worker_metrics.psutil = None
        else:
            del training_metrics._LocalSumEvaluator.evaluate_async
            worker_metrics.psutil = sys.modules["psutil"]

    addresses = [min(client.nthreads())]
    client.run(set_monitoring_broken, True, workers=addresses)
    try:
        model = tb.train(TABLE, "label", client=client, **OPTIONS)
    finally:
        client.run(set_monitoring_broken, False, workers=addresses)
    assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **OPTIONS))
    assert not model.report["training_scores"] and len(fetch_jobs(client)[0]["workers"]) == 1


def test_job_is_abandoned_when_its_client_exits():
    code = (
        "import os, sys, time, distributed, pyarrow, tallyboost\n"
        "def exit_abruptly(state): print(flush=True); sys.stdin.read(); os._exit(0)\n"
        "table = pyarrow.table({'x': range(99), 'orphan': range(9, 108)})\n"
        "client = distributed.Client(sys.argv[1])\n"
        "tallyboost.train(table, 'orphan', n_estimators=2, device='cpu', callbacks=[exit_abruptly])"
    )

    def wait_for_phase(phase):
        while (fetch_jobs(client)[0]["label"], fetch_jobs(client)[0]["phase"]) != ("orphan", phase):
            time.sleep(0.05)

    with start_cpu_cluster(1, **IN_PROCESS) as client:
        command = [sys.executable, "-c", code, client.scheduler.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            wait_for_phase("train")
        wait_for_phase("abandoned")


def test_recovery_is_reported(client):
    def increase_sample_rate():  # so that the worker sends a sample before it is killed
        from tallyboost.monitor import worker_metrics

        worker_metrics.SAMPLE_INTERVAL_SECONDS, worker_metrics.MAX_SAMPLES_PER_SECOND = 0.002, 1000

    client.run(increase_sample_rate)
    with inject_worker_loss(client, [1], (Event.TREES_GROWN, 5)):
        lost_address = max(client.nthreads())
        model = tb.train(TABLE, "label", valid=TABLE, client=client, **OPTIONS)
    job = fetch_jobs(client)[0]
    assert job["recoveries"] == model.report["recoveries"] == len(job["recent_recoveries"]) >= 1
    assert [worker["address"] for worker in job["workers"] if worker["lost"]] == [lost_address]
    assert sum(worker["rows"] for worker in job["workers"] if not worker["lost"]) == len(TABLE)
    training, valid = job["curves"]
    assert training["values"][-1] == pytest.approx(valid["values"][-1], rel=1e-12)


@pytest.mark.parametrize("missing_component", ["tallyboost", "bokeh", "dashboard"])
def test_training_continues_without_the_page(missing_component, monkeypatch, caplog, capsys):
    def raise_import_error(self, scheduler):
        raise ModuleNotFoundError("tallyboost")

    if missing_component == "tallyboost":
        monkeypatch.setattr(job_registry.JobRegistry, "start", raise_import_error)
    if missing_component == "bokeh":
        monkeypatch.setitem(sys.modules, "tallyboost.monitor.dashboard", None)
    scheduler = {"dashboard": missing_component != "dashboard"}
    with start_cpu_cluster(1, scheduler_kwargs=scheduler, **IN_PROCESS) as client:
        model = tb.train(TABLE, "label", client=client, verbose=True, **OPTIONS)
        assert missing_component == "tallyboost" or fetch_jobs(client)[0]["round"] == 12
    assert len(model.ensemble.trees) == 12 and "dashboard: " not in capsys.readouterr().err
    assert caplog.text.count("Training continues without") == (missing_component == "tallyboost")


def test_page_uses_the_http_prefix():
    with start_cpu_cluster(1, scheduler_kwargs={"http_prefix": "/team"}, **IN_PROCESS) as client:
        tb.train(TABLE, "label", client=client, **OPTIONS)
        page = fetch_text(client, "/team/tallyboost")
        script = re.search(r'src="([^"]*/bokeh\.min\.js[^"]*)"', page)[1]
        assert "Bokeh" in fetch_text(client, urljoin("/team/tallyboost", script))
        assert len(fetch_jobs(client, "/team/tallyboost.json")) == 1


def test_local_cluster_listens_on_loopback_and_prints_the_url(capsys):
    with open_local_client(workers=1) as client:
        tb.train(TABLE, "label", verbose=True, **OPTIONS)
        processes = [psutil.Process(), *map(psutil.Process, client.run(psutil.os.getpid).values())]
        sockets = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        url = urljoin(client.dashboard_link, "tallyboost")
        assert f"dashboard: {url}" in capsys.readouterr().err.splitlines()
