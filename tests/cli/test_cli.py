"""The subcommands, their output and their exit codes."""

import json
import re
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import xgboost
from support import make_table, serialize_model, to_feature_matrix, write_parquet_files

import tallyboost as tb
from tallyboost.cli.main import main

TABLE = make_table(9000, task="ranking")


@pytest.fixture(scope="module")
def ranker():
    return tb.train(TABLE, "label", group="qid", valid=TABLE, n_estimators=3, device="cpu")


@pytest.fixture
def working_directory(ranker, tmp_path, monkeypatch):
    """A temporary working directory that contains `data` and `m.json`."""
    write_parquet_files(TABLE, tmp_path / "data")
    ranker.save(tmp_path / "m.json")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_cli(*arguments):
    command = [sys.executable, "-m", "tallyboost", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def check_train_and_predict(tmp_path, cluster_options, device):
    data = write_parquet_files(TABLE, tmp_path / "data")
    path, out = tmp_path / "m.json", tmp_path / "out"
    param_options = ["--label=label", "--group=qid", "--n-estimators=5"]
    param_options += ["--eval-metric", "ndcg@3", "ndcg"]
    trained = run_cli(
        "train", data, "--valid", data, "--out", path, *param_options, *cluster_options
    )
    assert trained.returncode == 0, trained.stderr
    assert "round 5 of 5, valid ndcg@3" in trained.stderr
    options = {"n_estimators": 5, "eval_metric": ["ndcg@3", "ndcg"], "device": device}
    model = tb.train(data, "label", group="qid", valid=data, **options)
    assert path.read_bytes() == serialize_model(model)
    assert (
        run_cli("predict", path, data, "--out", out, "--keep", "qid", *cluster_options).returncode
        == 0
    )
    np.testing.assert_array_equal(pq.read_table(out)["prediction"], model.predict(data))
    assert pq.read_table(out)["qid"].equals(TABLE["qid"])


@pytest.mark.parametrize("option", ["--device", "--workers", "--scheduler"])
def test_train_and_predict(clusters, tmp_path, option):
    value = {"--device": "cpu", "--workers": 2}.get(option) or clusters(2).scheduler.address
    check_train_and_predict(tmp_path, [option, value, "--device", "cpu"], "cpu")


@pytest.mark.gpu
def test_train_and_predict_on_gpu_workers(tmp_path):
    check_train_and_predict(tmp_path, ["--gpus", 1], "cuda")


def test_demo_reaches_high_ndcg():
    result = run_cli("demo")
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert float(re.search(r"Held-out NDCG@10: (.*)", result.stdout)[1]) > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train data --label lable --out m.json", "Did you mean 'label'"),
        ("train data --label label --out absent/m.json", "Cannot write"),
        ("train data/part-000.parquet --label label --out data/part-000.parquet", "overwrite"),
        ("train data --label label --out data/model.json", "read as input"),
        ("train data/* --label label --out data/part-001.parquet", "overwrite"),
        ("train data --label label --out m.json --max-depth 99", "from 0 to 24"),
        ("train data --label label --out m.json --gpus 99", "GPU workers"),
        ("predict absent.json data --out out", "Cannot read the model"),
        ("train data --label label --out m.json/m.json", "Cannot write"),
        ("train data --label label --out m.json --init-model data", "Cannot read the model"),
        ("predict m.json data --out data", "is not empty"),
        ("predict m.json data --out out --output class", "needs a classifier"),
        ("predict m.json data --out out --keep qd", "Did you mean 'qid'"),
        ("evaluate m.json data --metrics rsme", "rmse"),
        ("evaluate m.json data --host-memory lots", "host_memory must be"),
        ("evaluate m.json absent", "absent"),
        ("inspect data/part-000.parquet", "not a valid tallyboost model"),
        ("export m.json --out m.json", "would overwrite the model"),
        ("export m.json --out data", "Cannot export"),
        ("export m.json --out absent/x.json", "Cannot export"),
    ],
)
def test_errors_print_one_line_and_exit_with_1(working_directory, capsys, arguments, message):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert main([*arguments.split(), "--json"]) == 1
    assert message in json.loads(capsys.readouterr().out)["error"]


def test_each_command_prints_json_and_text(ranker, working_directory, capsys):
    def get_text(arguments):
        assert main(arguments.split()) == 0
        return capsys.readouterr().out

    def get_json(arguments):
        return json.loads(get_text(arguments + " --json"))

    trained = get_json(
        "train data --label label --group qid --valid data --n-estimators 3"
        " --device cpu --out n.json"
    )
    assert trained["metrics"] == {"valid": {"ndcg@10": ranker.history["valid"]["ndcg@10"][-1]}}
    assert trained["trees"] == 3 and trained["report"]["rows_per_worker"] == [9000]
    scores = ranker.evaluate(TABLE, ["ndcg@3", "rmse"], device="cpu")
    assert get_json("evaluate m.json data --device cpu --metrics ndcg@3 rmse") == scores
    text = get_text("evaluate m.json data --device cpu --metrics rmse")
    assert text == f"rmse {scores['rmse']:.6g}\n"
    importances = get_json("inspect m.json --importance weight")["importances"]
    assert importances == ranker.importances("weight")
    text = get_text("inspect m.json --trees 1")
    assert "objective: rank:ndcg" in text and "'f0' float32" in text and ranker.dump(1) in text
    assert get_json("predict m.json data --out shap --output contributions")["out"] == "shap"
    assert pq.read_table("shap")["prediction"].type.list_size == 7
    assert get_json("export m.json --out x.json") == {"out": "x.json", "format": "xgboost"}
    xgboost_predictions = xgboost.Booster(model_file="x.json").inplace_predict(
        to_feature_matrix(TABLE)
    )
    np.testing.assert_array_equal(xgboost_predictions, ranker.predict(TABLE))


@pytest.mark.parametrize("command", ["demo", "train", "predict", "evaluate", "inspect", "export"])
def test_help_has_an_example_and_invalid_options_exit_with_2(capsys, command):
    for arguments, code in [("--help", 0), ('--storage-options={"secret"', 2)]:
        with pytest.raises(SystemExit) as exit_info:
            main([command, arguments])
        assert exit_info.value.code == code
    assert f"Example: tallyboost {command}" in capsys.readouterr().out


def test_broken_pipe_causes_no_traceback(working_directory):
    command = [sys.executable, "-m", "tallyboost", "inspect", "m.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
