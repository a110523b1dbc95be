"""Files saved by a release must load in every later release. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tallyboost as tb

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
VERSION_1_TABLE = pa.table(
    {
        "single": pa.array([0.5, np.inf, None, 0.5, 0.5, 0.5, 0.5, 0.5], pa.float32()),
        "double": [0.1, 0.1, 0.1, 0.7, 0.1, 0.1, 0.1, 0.1],
        "signed": [-(2**62)] * 4 + [1 - 2**62] + [-(2**62)] * 3,
        "unsigned": pa.array([2**63] * 5 + [2**63 + 1] + [2**63] * 2, pa.uint64()),
        "instant": pa.array([10**9] * 6 + [10**9 + 1, 10**9], pa.timestamp("s")),
        "length": pa.array([5] * 7 + [6], pa.duration("ns")),
        "label": np.arange(8) * 1.5,
    }
)


def test_format_version_1():
    model = tb.load(MODEL_DIRECTORY / "version-1.json")
    np.testing.assert_allclose(model.predict(VERSION_1_TABLE), np.arange(8) * 1.5, atol=1e-6)
    assert model.features == VERSION_1_TABLE.column_names[:-1] and model.settings["max_depth"] == 7
    assert (model.history, model.best_iteration) == ({"valid": {"rmse": [0.0]}}, 0)


def make_shop_table():
    """Uses no random numbers, which could change between library versions."""
    row = np.arange(600)
    size, town, shop = row * 37 % 101 / 4, row % 5, row * 7 % 300
    labels = np.array(["bar", "café", "inn"])[(town + (size > 12) + (shop < 90)) % 3]
    return pa.table({"size": size, "town": town.astype(str), "shop": shop, "label": labels})


SHOP_PARAMS = {"categorical": "shop", "valid": make_shop_table()[:100], "device": "cpu"}
LEARNERS = {"trees": ("n_estimators", {"max_depth": 3}), "linear": ("epochs", {"hash_bits": 8})}


@pytest.mark.parametrize("learner", LEARNERS)
def test_format_version_2(learner):
    model = tb.load(MODEL_DIRECTORY / f"version-2-{learner}.json")
    expected = json.loads((MODEL_DIRECTORY / "version-2-margins.json").read_text())[learner]
    np.testing.assert_allclose(model.predict(make_shop_table()[:20], "margin"), expected, atol=1e-6)
    assert model.classes == ["bar", "café", "inn"] and model.features == ["size", "town", "shop"]
    assert model.evaluate(SHOP_PARAMS["valid"])["mlogloss"] == pytest.approx(
        model.history["valid"]["mlogloss"][-1]
    )


@pytest.mark.parametrize("learner", LEARNERS)
def test_checkpoint_version_1(learner, tmp_path):
    """The checkpoint has the two rounds of the version 2 model."""
    directory = shutil.copytree(MODEL_DIRECTORY / f"checkpoint-1-{learner}", tmp_path / "saved")
    (count_param, options), rounds = LEARNERS[learner], []
    options = {
        count_param: 3,
        "learner": learner,
        "checkpoint": directory,
        **options,
        **SHOP_PARAMS,
    }
    model = tb.train(
        make_shop_table(), "label", callbacks=lambda state: rounds.append(state.round), **options
    )
    saved = tb.load(MODEL_DIRECTORY / f"version-2-{learner}.json").history["valid"]["mlogloss"]
    assert rounds == [3] and model.history["valid"]["mlogloss"][:2] == saved


def make_weighted_shop_table():
    """The rows of weight 0 affect the order of the categories by frequency."""
    row = np.arange(600)
    return make_shop_table().append_column("weight", [(row * row % 7 > 1) * (1.0 + row % 4)])


def test_linear_checkpoint_version_1_with_zero_weights(tmp_path):
    directory = shutil.copytree(MODEL_DIRECTORY / "checkpoint-1-weighted", tmp_path / "saved")
    options, rounds = {"learner": "linear", "weight": "weight", "device": "cpu"}, []
    options |= {"epochs": 3, "checkpoint": directory, "callbacks": lambda s: rounds.append(s.round)}
    tb.train(make_weighted_shop_table(), "label", **options)
    assert rounds == [3]


@pytest.mark.parametrize("learner", LEARNERS)
def test_checkpoint_version_2_of_a_continued_model(learner, tmp_path):
    """Its fingerprints cover the text of the format 3 model that it continues."""
    directory = shutil.copytree(MODEL_DIRECTORY / f"checkpoint-2-{learner}", tmp_path / "saved")
    init_model, rounds = tb.load(MODEL_DIRECTORY / f"version-3-{learner}.json"), []
    assert init_model.evaluate(make_weighted_shop_table())["mlogloss"] == pytest.approx(
        init_model.history["valid"]["mlogloss"][-1]
    )
    options = {LEARNERS[learner][0]: 3, "checkpoint": directory, "init_model": init_model}
    options |= {"device": "cpu", "callbacks": lambda state: rounds.append(state.round)}
    tb.train(make_weighted_shop_table(), "label", **options)
    assert rounds == [3]
