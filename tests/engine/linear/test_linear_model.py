"""A linear model's inputs, coefficients, predictions and file."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from linear_support import ROLE_PARAMS, SPARSE_COLUMNS, make_mixed_table, train_linear
from support import make_table, serialize_model

import tallyboost as tb
from tallyboost.params.definitions import PARAM_SPECS


def compute_reference_margin(model, row):
    """A margin from the named coefficients alone."""
    coefficients, total = model.coefficients, model.intercept
    for name in model.features:
        value = row[name]
        if value is None or value != value:
            total = total + coefficients[f"{name} is missing"]
        else:
            total = total + (
                coefficients[f"{name}={value}"] if name == "few" else coefficients[name] * value
            )
    pairs = zip(row["indices"], row["values"], strict=True)
    return total + sum(coefficients[f"indices[{index}]"] * value for index, value in pairs)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_coefficients_are_in_the_users_units(device_type, task):
    table = make_mixed_table(2000, task).drop_columns("many")
    objective = "multi:softprob" if task == "multiclass" else None
    model = train_linear(table, epochs=3, objective=objective, device=device_type, **ROLE_PARAMS)
    expected = [compute_reference_margin(model, row) for row in table.slice(0, 200).to_pylist()]
    np.testing.assert_allclose(
        model.predict(table, "margin", device=device_type)[:200], expected, atol=2e-4
    )


def test_loaded_model_predicts_identically_through_every_api(tmp_path):
    table, other = make_mixed_table(2000, "multiclass"), make_mixed_table(500, "multiclass", seed=5)
    model = train_linear(table, epochs=2, objective="multi:softprob", valid=other, **ROLE_PARAMS)
    model.save(tmp_path / "model.json")
    loaded, expected = tb.load(tmp_path / "model.json"), model.predict(other)
    assert serialize_model(loaded) == serialize_model(model) and "many#" in "".join(
        loaded.coefficients
    )
    loaded.predict_to_parquet(other, tmp_path / "out")
    written = pq.read_table(tmp_path / "out")["prediction"].to_pylist()
    for actual in (loaded.predict(other), loaded.predict(other.to_pandas()), written):
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(loaded.predict(other.slice(1, 1).to_pylist()[0]), expected[1:2])
    assert loaded.predict(other.slice(0, 0)).shape == (0, 4)
    last = model.history["valid"]["mlogloss"][-1]
    assert loaded.evaluate(other)["mlogloss"] == last


@pytest.mark.parametrize(
    "corruption",
    [{"weights": ["AAAA"]}, {"indices": "/////w=="}, {"scales": []}, {"sparse": ["a"]}],
)
def test_corrupt_file_is_rejected(tmp_path, corruption):
    document = json.loads(
        serialize_model(train_linear(make_mixed_table(300), epochs=1, **ROLE_PARAMS))
    )
    (tmp_path / "model.json").write_text(json.dumps(document | corruption))
    with pytest.raises(tb.TallyboostError, match="not a valid tallyboost model"):
        tb.load(tmp_path / "model.json")


def test_unseen_categories_score_the_mean_and_unseen_indices_zero():
    rows = {"few": ["a", "b", None] * 50, "indices": [[1], [2], None] * 50, "label": [0, 1, 1] * 50}
    model = train_linear(
        pa.table(rows | {"values": [[1.0], [2.0], None] * 50}), sparse=SPARSE_COLUMNS
    )
    indices, values = [[0, 3, (1 << 26) - 1], [], [], []], [[9.0] * 3, [], [], []]
    rows = {"few": ["new", "a", "b", None], "indices": indices, "values": values}
    unseen, *seen = model.predict(pa.table(rows), "margin")
    assert unseen == pytest.approx(np.mean(seen), abs=1e-5) and seen[2] > unseen


def test_degenerate_columns_train(device_type):
    rng = np.random.default_rng(0)
    seconds = rng.integers(0, 1000, 3000)
    columns = {
        "when": pa.array(seconds + 1_800_000_000, pa.timestamp("s")),
        "constant": np.full(3000, 0.1),
        "empty": pa.nulls(3000, pa.float64()),
        "extreme": np.where(seconds % 7 == 0, np.inf, rng.standard_normal(3000) * 1e30),
        "unsigned": (seconds % 3).astype(np.uint64),
        "label": seconds / 100 + seconds % 3,
    }
    model = train_linear(pa.table(columns), l2=0, device=device_type)
    assert model.coefficients["when"] == pytest.approx(1e-8, rel=1e-3)  # for each microsecond
    assert model.coefficients["unsigned"] == pytest.approx(1, rel=1e-3)
    assert model.coefficients["constant"] == 0
    np.testing.assert_allclose(model.predict(pa.table(columns)), columns["label"], atol=0.01)
    assert train_linear(
        pa.table(columns).slice(0, 1), device=device_type
    ).intercept == pytest.approx(columns["label"][0])


def test_a_warm_start_keeps_its_model_on_other_data_and_then_improves_it(device_type):
    old, new = make_mixed_table(250), make_mixed_table(4000, seed=3)
    first = train_linear(old, device=device_type, **ROLE_PARAMS)
    options = {"weight": "weight", "init_model": first, "device": device_type}
    unchanged = tb.train(new, "label", epochs=0, **options)
    margins = [model.predict(old, "margin") for model in (first, unchanged)]
    np.testing.assert_allclose(*margins, atol=1e-4)
    assert len(unchanged.coefficients) > len(first.coefficients)
    continued = tb.train(new, "label", **options)
    assert continued.evaluate(new)["logloss"] < 0.9 * first.evaluate(new)["logloss"]


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([[1], [-1]], [[1.0], [1.0]], "'indices' of the frame has the index -1"),
        ([[1], [1 << 26]], [[1.0], [1.0]], "has the index 67108864"),
        ([[1], [None]], [[1.0], [1.0]], "an index that is null"),
        ([[1], [1, 2]], [[1.0, 2.0], [1.0]], "differ in the length of a row"),
        ([[1], [2]], [[1.0], [np.inf]], "'values' of the frame has a value that is infinite"),
        ([[1.5], [2.0]], [[1.0], [1.0]], "must contain lists of integers"),
        ([[1], [2]], [1.0, 1.0], "'values' of the frame must contain lists of numbers"),
    ],
)
def test_invalid_sparse_rows_are_rejected(indices, values, message):
    with pytest.raises(tb.TallyboostError, match=message):
        train_linear(
            pa.table({"indices": indices, "values": values, "label": [0, 1]}), sparse=SPARSE_COLUMNS
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_estimators": 3}, "n_estimators is a parameter of learner='trees'.*Use epochs"),
        ({"learner": "trees", "l2": 1}, "l2 is a parameter of learner='linear'.*Use reg_lambda"),
        ({"learner": "trees", "objective": "binary:hinge"}, "objective must be one of"),
        ({"objective": "count:poisson"}, "objective must be one of"),
        ({"objective": lambda *_: None}, "objective must be one of"),
        ({"combine": "sound", "l1": 1}, "needs a smooth loss"),
        ({"optimizer": "adm"}, "adam"),
        ({"sparse": "f0"}, "two column names"),
        ({"sparse": ("f0", "nowhere")}, "'nowhere' is missing"),
    ],
)
def test_invalid_params_are_rejected_by_name(params, message):
    with pytest.raises(tb.TallyboostError, match=message):
        train_linear(make_table(50), **params)


def test_model_saves_only_its_learners_params():
    table = make_table(50)
    for learner, model in [
        ("linear", train_linear(table, epochs=1)),
        ("trees", tb.train(table, "label", n_estimators=0, device="cpu")),
    ]:
        assert model.settings and all(
            learner in PARAM_SPECS[name].learners for name in model.settings
        )
    with pytest.raises(tb.TallyboostError, match="needs a linear model"):
        _ = model.coefficients
    with pytest.raises(tb.TallyboostError, match="init_model has learner='trees'"):
        train_linear(table, init_model=model)


def test_documentation_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    markdown, namespace = (Path(__file__).parents[3] / "docs" / "linear.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", markdown, re.S):
        exec(code, namespace)
    assert namespace["model"].coefficients
