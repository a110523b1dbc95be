"""The training curve, the progress bar and the components of the dashboard page."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import get_role_params, make_full_table, make_table, serialize_model

import tallyboost as tb
from tallyboost.engine.trees import training_metrics
from tallyboost.monitor import curves, dashboard, monitor, progress, worker_metrics
from tallyboost.monitor.status import StatusTracker

TABLE = make_table(3000)


@pytest.fixture
def read_terminal(capsys, monkeypatch):
    """Makes standard error report that it is a terminal. Returns a function that reads it."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    return lambda: capsys.readouterr().err


@pytest.fixture
def score_every_round(monkeypatch):
    monkeypatch.setattr(training_metrics, "MAX_TIME_FRACTION", np.inf)
    monkeypatch.setattr(training_metrics, "MIN_INTERVAL_SECONDS", 0)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
def test_training_curve_is_exact_and_model_is_unchanged(
    task, device_type, read_terminal, score_every_round
):
    # In training, the encodings of these columns depend on the row's fold.
    table = make_full_table(3000, task).drop_columns(["many", "few"])
    options = {"n_estimators": 6, "max_depth": 3, "subsample": 0.7, **get_role_params(task)}
    options |= {"valid": table, "device": device_type}
    model = tb.train(table, "label", **options)
    unmonitored = tb.train(table, "label", verbose=False, **options)
    assert serialize_model(model) == serialize_model(unmonitored)
    ((metric, values),) = model.history["valid"].items()
    assert model.report["training_scores"] == {metric: dict(enumerate(values, 1))}


@pytest.mark.parametrize("metrics", [["rmse", "calibration"], ["query-auc", "ndcg@3"]])
def test_worker_sums_combine_to_the_dataset_metric(clusters, metrics):
    table = make_table(10_000, task="ranking")
    options = {"group": "qid", "eval_metric": metrics, "n_estimators": 5, "device": "cpu"}
    model = tb.train(table, "label", valid=table, client=clusters(2), **options)
    assert all(model.report["rows_per_worker"])
    for metric, values in model.history["valid"].items():
        points = model.report["training_scores"][metric]
        assert {1, 5} <= set(points)
        assert points == pytest.approx({n: values[n - 1] for n in points}, rel=1e-12)


def test_spilled_rows_are_scored(device_type, read_terminal, score_every_round):
    table, options = make_table(150_000), {"n_estimators": 2, "max_depth": 2, "device": device_type}
    budgets = {"host_memory": "4MB", "gpu_memory": "4MB"}
    model = tb.train(table, "label", **budgets, **options)
    assert model.report["bytes_on_disk"]
    unmonitored = tb.train(table, "label", verbose=False, **options)
    assert serialize_model(model) == serialize_model(unmonitored)
    loss = model.evaluate(table, device=device_type)["logloss"]
    assert model.report["training_scores"]["logloss"][2] == pytest.approx(loss)


def test_scoring_respects_max_time_fraction(read_terminal, monkeypatch):
    monkeypatch.setattr(training_metrics, "MAX_TIME_FRACTION", 1e-12)
    first = tb.train(TABLE, "label", n_estimators=3, device="cpu")
    options = {"init_model": first, "eval_metric": "auc", "device": "cpu"}
    model = tb.train(TABLE, "label", n_estimators=30, **options)
    assert list(model.report["training_scores"]["logloss"]) == [1, 3, 8, 30]


def test_progress_bar_shows_every_phase(read_terminal, monkeypatch):
    monkeypatch.setattr(monitor, "POLL_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(worker_metrics, "SAMPLE_INTERVAL_SECONDS", 0.001)
    start_phase, update = worker_metrics.WorkerMetrics._start_phase, progress.ProgressBar.update
    seen = set()

    def record_update(self, status):
        update(self, status)
        seen.add((status["phase"], status["phase_done"]))

    def start_phase_when_shown(self, phase):
        """Block until the bar has shown the end of each read phase, and the start of training."""
        while phase != "sketch" and ({"bin": "sketch", "train": "bin"}[phase], 1) not in seen:
            time.sleep(0.001)
        start_phase(self, phase)
        while phase == "train" and ("train", 0) not in seen:
            time.sleep(0.001)

    monkeypatch.setattr(progress.ProgressBar, "update", record_update)
    monkeypatch.setattr(worker_metrics.WorkerMetrics, "_start_phase", start_phase_when_shown)
    valid = {"\x1b[2J{x}": TABLE}
    model = tb.train(TABLE, "label", valid=valid, n_estimators=8, device="cpu")
    output, loss = read_terminal(), model.history["\x1b[2J{x}"]["logloss"][-1]
    assert 0 < output.index("\rreading") < output.index("\rbinning") < output.index("\rtraining")
    last_line = output.split("\r")[-1]
    assert (
        last_line.startswith("finished   100%") and "8/8" in last_line and last_line.endswith("\n")
    )
    assert f"\\x1b[2J{{x}} logloss {loss:.5g}" in last_line and "\x1b[2J" not in output
    assert "round 8 of 8" not in output


def test_log_lines_without_a_terminal_require_verbose(capsys):
    tb.train(TABLE, "label", n_estimators=4, device="cpu")
    assert not capsys.readouterr().err
    tb.train(TABLE, "label", valid={"\x1b[2J": TABLE}, n_estimators=4, device="cpu", verbose=True)
    lines = capsys.readouterr().err
    assert "round 4 of 4, \\x1b[2J logloss" in lines and "\r" not in lines and "\x1b" not in lines


def test_notebook_progress_bar_uses_stdout(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    tb.train(TABLE, "label", n_estimators=4, device="cpu")
    output = capsys.readouterr()
    assert "4/4" in output.out and "training logloss" in output.out and not output.err


@pytest.mark.parametrize(
    "method",
    [
        (progress.ProgressBar, "update"),
        (progress.ProgressBar, "close"),
        (StatusTracker, "get_status"),
    ],
)
def test_monitor_failure_is_logged_once_and_training_continues(
    method, read_terminal, monkeypatch, caplog
):
    monkeypatch.setattr(*method, None)
    assert len(tb.train(TABLE, "label", n_estimators=4, device="cpu").ensemble.trees) == 4
    assert caplog.text.count("Training continues without") == 1


def test_downsampling_keeps_first_best_and_last_rounds():
    values = [float("nan"), *np.linspace(1, 0, 99_999)]
    aggregator = curves.TrainingScoreAggregator()
    for number in range(1, 20_001):
        aggregator.add_sums(0, 1, number, {"mae": (number, 0, 1, 1)})
    training_scores = aggregator.get_scores_until(20_000)
    training, valid = curves.build_curves({"v": {"mae": values}}, training_scores, 77_777)
    assert len(valid["rounds"]) <= curves.MAX_CURVE_POINTS + 2 and valid["values"][0] is None
    assert {1, 77_777, 100_000} <= set(valid["rounds"])
    assert len(training["rounds"]) <= curves.MAX_CURVE_POINTS
    assert training["values"] == training["rounds"]
    assert {1, 20_000} <= set(training["rounds"]) and np.diff(training["rounds"]).max() < 500


def test_straggler_is_marked_and_listed_among_many_workers():
    def make_worker(index, train_seconds):
        memory = {memory_type: {"used": 10**9, "budget": 10**10} for memory_type in ("gpu", "host")}
        seconds = {"train": train_seconds, "exchange": 10 - train_seconds}
        metrics = {"seconds": seconds, "memory": memory, "pages": {"gpu": 10**9, "disk": 10**6}}
        return {"address": f"tcp://w{index}", "lost": False, "rows": 9, **metrics}

    table = dashboard._render_worker_table(
        [make_worker(n, 9 if n == 90 else 4) for n in range(100)]
    )
    (straggler_row,) = [line for line in table.split("<tr") if "straggler" in line]
    assert "w90" in straggler_row and "1.0 GB GPU, 1.0 MB disk" in straggler_row
    assert "GPU memory" in table and "32 of 100" in table


@pytest.mark.gpu
def test_gpu_memory_is_reported(read_terminal, monkeypatch):
    seen = []
    monkeypatch.setattr(progress.ProgressBar, "update", lambda self, status: seen.append(status))
    model = tb.train(TABLE, "label", n_estimators=4, device="cuda")
    (worker,) = seen[-1]["workers"]
    gpu = worker["memory"]["gpu"]
    assert 0 < model.report["bytes_on_gpu"] == worker["pages"]["gpu"] <= gpu["used"] < gpu["budget"]


def test_only_the_first_run_logs_compilation(tmp_path):
    script = "import pyarrow as pa, tallyboost as tb\n"
    script += (
        "tb.train(pa.table({'x': [1.0, 2], 'y': [0.5, 2]}), 'y', learner='linear', device='cpu')"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        ).stderr
        for _ in range(2)
    ]
    assert outputs == ["tallyboost is compiling kernels, which later runs will reuse\n", ""]


def test_best_round_is_reported_without_early_stopping(read_terminal, monkeypatch):
    statuses = []
    monkeypatch.setattr(progress.ProgressBar, "update", lambda _, status: statuses.append(status))
    options = {"n_estimators": 20, "learning_rate": 1, "device": "cpu"}
    model = tb.train(TABLE, "label", valid=make_table(900, seed=1), **options)
    losses = model.history["valid"]["logloss"]
    expected = {"round": np.argmin(losses) + 1, "data": "valid", "metric": "logloss"}
    assert statuses[-1]["best"] == expected | {"value": min(losses)} and expected["round"] < 20
    assert model.best_iteration is None and len(model.ensemble.trees) == 20
