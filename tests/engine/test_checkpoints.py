"""Resuming from a checkpoint, and continuing a model."""

import subprocess
import sys

import numpy as np
import pyarrow.compute as pc
import pytest
from support import (
    get_role_params,
    make_full_table,
    make_table,
    serialize_model,
    write_parquet_files,
)

import tallyboost as tb

TABLE = make_table(12_000, task="ranking")
OPTIONS = {"group": "qid", "n_estimators": 8, "valid": TABLE.slice(0, 3000), "device": "cpu"}


def interrupt_at(round_number):
    def callback(state):
        if state.round == round_number:
            raise KeyboardInterrupt

    return callback


def run_until_interrupt(table, directory, round_number=3, **options):
    with pytest.raises(KeyboardInterrupt):
        tb.train(
            table, "label", checkpoint=directory, callbacks=[interrupt_at(round_number)], **options
        )


@pytest.mark.parametrize("task", ["binary", "multiclass", "ranking"])
def test_the_same_call_resumes_on_any_cluster_and_budget(clusters, tmp_path, task):
    table, observed = make_full_table(12_000, task), []
    options = {"n_estimators": 8, "subsample": 0.7, "valid": table.slice(0, 3000), "max_bin": 32}
    options |= {"early_stopping_rounds": 20, "device": "cpu", **get_role_params(task)}
    run_until_interrupt(table, tmp_path, **options)
    resources = {"client": clusters(2), "host_memory": "3MB", "checkpoint": tmp_path}
    model = tb.train(
        table, "label", callbacks=lambda s: observed.append(s.round), **resources, **options
    )
    assert observed == [4, 5, 6, 7, 8]
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **options))


def test_a_killed_client_and_cluster_lose_no_finished_round(tmp_path):
    data, observed = write_parquet_files(TABLE, tmp_path / "data"), []
    code = """
import os, signal, psutil, tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client

def kill(state):
    if state.round == 5:
        for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
            process.send_signal(signal.SIGKILL)

if __name__ == "__main__":
    with open_local_client(workers=2):
        tb.train("data", "label", group="qid", checkpoint="saved", callbacks=kill, device="cpu")
"""
    (tmp_path / "job.py").write_text(code)
    assert subprocess.run([sys.executable, "job.py"], cwd=tmp_path).returncode == -9
    options = {"group": "qid", "n_estimators": 7, "device": "cpu"}
    resume_options = {
        "checkpoint": tmp_path / "saved",
        "callbacks": lambda s: observed.append(s.round),
    }
    model = tb.train(data, "label", **resume_options, **options)
    assert observed == [6, 7] and serialize_model(model) == serialize_model(
        tb.train(data, "label", **options)
    )


def test_finished_or_stopped_job_is_reproducible_and_extensible(tmp_path):
    def train(**options):
        return serialize_model(tb.train(TABLE, "label", **OPTIONS | options))

    stop = {"callbacks": lambda state: state.round >= 3}
    assert train(checkpoint=tmp_path, **stop) == train(checkpoint=tmp_path, **stop) == train(**stop)
    for rounds in (8, 8, 11, 2):
        assert train(checkpoint=tmp_path, n_estimators=rounds) == train(n_estimators=rounds)


def replace_column(name, values):
    return TABLE.set_column(TABLE.column_names.index(name), name, [values])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"max_depth": 3}, "max_depth = 6, not 3"),
        (TABLE, {"objective": "rank:pairwise"}, "objective"),
        (TABLE, {"exclude": ["f2"]}, "features"),
        (TABLE, {"ndcg_exp_gain": False}, "ndcg_exp_gain"),
        (TABLE.slice(1), {}, "rows of the training data = 12000, not 11999"),
        (replace_column("label", np.roll(TABLE["label"], 1)), {}, "values in the training data"),
        (replace_column("f3", pc.negate(TABLE["f3"])), {}, "values in the training data"),
        (replace_column("qid", np.roll(TABLE["qid"], 1)), {}, "values in the training data"),
        (TABLE, {"valid": TABLE.slice(1, 3000)}, "values in validation set 'valid'"),
    ],
)
def test_mismatched_data_or_params_are_rejected_by_name(tmp_path, table, options, message):
    run_until_interrupt(TABLE, tmp_path, **OPTIONS)
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(tb.TallyboostError, match=message):
        tb.train(table, "label", checkpoint=tmp_path, **OPTIONS | options)
    assert saved == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_truncated_line_is_dropped_and_corruption_is_reported(tmp_path):
    run_until_interrupt(TABLE, tmp_path, **OPTIONS)
    log, start = tmp_path / "rounds.log", tmp_path / "start.json"
    log.write_bytes(log.read_bytes()[:-100])
    expected = serialize_model(tb.train(TABLE, "label", **OPTIONS))
    for _ in range(2):
        assert serialize_model(tb.train(TABLE, "label", checkpoint=tmp_path, **OPTIONS)) == expected
    for path in (log, start):
        path.write_bytes(path.read_bytes().replace(b"1", b"0", 40).replace(b'n":0', b'n":1', 1))
        with pytest.raises(tb.TallyboostError, match=f"{path.name} is not a valid.*To restart"):
            tb.train(TABLE, "label", checkpoint=tmp_path, **OPTIONS)


def test_two_jobs_cannot_share_a_directory(tmp_path):
    def start_second_job(state):
        tb.train(TABLE, "label", checkpoint=tmp_path, **OPTIONS)

    with pytest.raises(tb.TallyboostError, match="Another job"):
        tb.train(TABLE, "label", checkpoint=tmp_path, callbacks=start_second_job, **OPTIONS)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
def test_continuing_on_the_same_data_equals_one_longer_run(device_type, tmp_path, task):
    table = make_full_table(12_000, task)
    options = {"subsample": 0.8, "device": device_type, "max_bin": 32, **get_role_params(task)}
    tb.train(table, "label", n_estimators=3, **options).save(tmp_path / "first.json")
    budgets = {"host_memory": "3MB", "gpu_memory": "3MB"}
    continued = tb.train(
        table, "label", n_estimators=4, init_model=tmp_path / "first.json", **options | budgets
    )
    expected = tb.train(table, "label", n_estimators=7, **options)
    np.testing.assert_array_equal(continued.predict(table), expected.predict(table))


def test_continuing_on_other_data_keeps_initial_trees_and_learns_new_categories(tmp_path):
    old, new = make_full_table(9000, "regression"), make_full_table(9000, "regression", seed=5)
    town = np.arange(9000) % 2
    new = new.set_column(new.column_names.index("few"), "few", [np.where(town, "Oslo", "Rome")])
    new = new.set_column(new.column_names.index("label"), "label", pc.add(new["label"], 5.0 * town))
    first = tb.train(old, "label", n_estimators=10, exclude="qid")
    unchanged = tb.train(new, "label", n_estimators=0, init_model=first)
    np.testing.assert_array_equal(unchanged.predict(old), first.predict(old))
    held_out = make_full_table(9000, "regression", seed=7)
    continued = tb.train(
        new, "label", n_estimators=60, init_model=first, valid=held_out, checkpoint=tmp_path
    )
    continued.save(tmp_path / "more.json")
    assert (
        tb.load(tmp_path / "more.json").evaluate(held_out)["rmse"]
        == continued.history["valid"]["rmse"][-1]
    )
    scores = continued.predict(new)
    assert scores[town == 1].mean() - scores[town == 0].mean() == pytest.approx(5, abs=0.3)
    for options, message in [
        ({"objective": "reg:gamma"}, "objective"),
        ({"exclude": "f1"}, "'f1'"),
    ]:
        with pytest.raises(tb.TallyboostError, match=message):
            tb.train(new, "label", init_model=first, **options)


def test_a_linear_job_neither_removes_nor_overwrites_the_users_epochs(tmp_path):
    options = {"learner": "linear", "checkpoint": tmp_path, "device": "cpu", "tolerance": 0}
    table, user_files = make_table(600), [tmp_path / "epoch-1.npz", tmp_path / "epoch-1-best.npz"]
    for path in user_files:
        path.write_text("mine")
    with pytest.raises(tb.TallyboostError, match=r"would replace .*epoch-1\.npz"):
        tb.train(table, "label", epochs=2, **options)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        user_files, "mine"
    )
    user_files[0].unlink()
    for epochs in (2, 4):
        tb.train(table, "label", epochs=epochs, **options)
        assert set(tmp_path.glob("*.npz")) == {user_files[1], tmp_path / f"epoch-{epochs}.npz"}


@pytest.mark.parametrize(("saved", "requested"), [("trees", "linear"), ("linear", "trees")])
def test_checkpoint_of_the_other_learner_is_rejected(tmp_path, saved, requested):
    table = make_table(600)
    run_until_interrupt(table, tmp_path, 1, learner=saved, device="cpu")
    with pytest.raises(tb.TallyboostError, match=f"learner = '{saved}', not '{requested}'"):
        tb.train(table, "label", checkpoint=tmp_path, learner=requested, device="cpu")
