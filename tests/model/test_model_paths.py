"""Paths of models, checkpoints and optimizer states: `~` is expanded, and URLs are rejected."""

import numpy as np
import pytest
from support import make_table

import tallyboost as tb
from tallyboost.cli.main import main
from tallyboost.optim import Optimizer

TABLE = make_table(99)
FAST_PARAMS = {"n_estimators": 1, "device": "cpu"}
WRITERS = {
    "model": lambda path: tb.train(TABLE, "label", **FAST_PARAMS).save(path),
    "export": lambda path: tb.train(TABLE, "label", **FAST_PARAMS).export(path),
    "checkpoint": lambda path: tb.train(TABLE, "label", checkpoint=path, **FAST_PARAMS),
    "optimizer": lambda path: Optimizer(np.zeros(2), "adam").save(path),
}
READERS = {"model": tb.load, "optimizer": Optimizer(np.zeros(2), "adam").restore}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.mark.parametrize("operation", [*WRITERS.values(), *READERS.values()])
def test_url_is_rejected_with_credentials_redacted(home, operation):
    with pytest.raises(tb.TallyboostError, match=r"on this machine, not memory://bucket/saved\.$"):
        operation("memory://key:secret@bucket/saved")
    assert list(home.parent.iterdir()) == [home]


@pytest.mark.parametrize("artifact", WRITERS)
def test_tilde_expands_to_the_home_directory(home, artifact):
    WRITERS[artifact]("~/saved")
    assert (home / "saved").exists() and list(home.parent.iterdir()) == [home]
    if artifact in READERS:
        READERS[artifact]("~/saved")


def test_cli_overwrite_checks_expand_the_tilde(home, capsys):
    WRITERS["model"]("~/saved")
    assert main(["export", "~/saved", "--out=~/saved"]) == 1
    assert "would overwrite the model" in capsys.readouterr().err
    assert main(["train", "~", "--label=label", "--out=~/model.json"]) == 1
    assert "read as input" in capsys.readouterr().err


def test_loading_an_xgboost_model_names_its_format(home):
    WRITERS["export"]("xgboost.json")
    with pytest.raises(tb.TallyboostError, match="in XGBoost's format"):
        tb.load("xgboost.json")
