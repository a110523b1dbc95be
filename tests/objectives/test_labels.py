"""Inference of the objective and the positive class, and the precision of large labels."""

import numpy as np
import pandas as pd
import pytest
from support import serialize_model

import tallyboost as tb
from tallyboost.cli.main import main
from tallyboost.objectives.base import Task

RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, 3000))
ROWS = pd.DataFrame({"x": X})
LEARNERS = [{"n_estimators": 20}, {"learner": "linear", "epochs": 4}]
INDEX = np.arange(3000)


@pytest.mark.parametrize("options", LEARNERS)
@pytest.mark.parametrize(
    ("labels", "classifier"),
    [
        (INDEX % 5 + 1, "multi:softprob"),
        (INDEX % 3 * 1000.0, "multi:softprob"),
        (INDEX % 32 * 7, "multi:softprob"),
        (np.where(INDEX % 600 == 17, 0, INDEX % 600), "multi:softprob"),
        (INDEX % 1000 + 1.0, "multi:softprob"),
        (INDEX % 2 * 250.0, "binary:logistic"),
        (INDEX % 2 + 1, "binary:logistic"),
    ],
)
def test_ambiguous_label_names_both_objectives(options, labels, classifier):
    with pytest.raises(tb.TallyboostError, match=f"'y'.*'{classifier}'.*'reg:squarederror'"):
        tb.train(ROWS.assign(y=labels), "y", **options)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (INDEX % 2 * 1.0, {}, "binary:logistic"),
        (INDEX % 2 * 2 - 1, {}, "binary:logistic"),
        (INDEX % 2 == 1, {}, "binary:logistic"),
        (INDEX % 2 + 1, {"positive_class": 1}, "binary:logistic"),
        (INDEX % 4, {"num_class": 4}, "multi:softprob"),
        ((INDEX % 4).astype(str), {}, "multi:softprob"),
        (INDEX % 4 + 0.5, {}, "reg:squarederror"),
        (INDEX % 60 + 18, {}, "reg:squarederror"),
        (INDEX % 40 * 3, {}, "reg:squarederror"),
        (INDEX % 1001, {}, "reg:squarederror"),
    ],
)
def test_objective_is_inferred_from_unambiguous_label(labels, options, expected):
    assert tb.train(ROWS.assign(y=labels), "y", n_estimators=0, **options).objective == expected


@pytest.mark.parametrize("options", LEARNERS)
@pytest.mark.parametrize(
    ("negative", "positive", "positive_class"),
    [
        ("no", "Yes", None),
        ("false", "TRUE", None),
        ("n", "Y", None),
        ("f", "T", None),
        ("0", "1", None),
        ("stayed", "churned", "churned"),
        ("yes", "no", "no"),
        (1, 0, 0),
        (True, False, "false"),
        (2, 1, "1"),
    ],
)
def test_binary_model_predicts_the_positive_class(options, negative, positive, positive_class):
    is_positive = X + NOISE > 2
    rows = ROWS.assign(y=np.where(is_positive, positive, negative))
    encoded = ROWS.assign(y=is_positive)
    model = tb.train(rows, "y", positive_class=positive_class, **options)
    expected = tb.train(encoded, "y", **options)
    assert model.classes == [negative, positive]
    np.testing.assert_array_equal(model.predict(ROWS), expected.predict(ROWS))
    assert model.evaluate(rows, "aucpr") == expected.evaluate(encoded, "aucpr")
    assert model.predict({"x": -3.0}, "class")[0] == negative


@pytest.mark.parametrize(
    ("labels", "options", "task", "output_count"),
    [
        (INDEX % 2, {}, Task.REGRESSION, 1),
        (np.where(X > 0, "yes", "no"), {}, Task.BINARY, 1),
        (INDEX % 2, {"num_class": 2}, Task.MULTICLASS, 2),
        ((INDEX % 3).astype(str), {}, Task.MULTICLASS, 3),
    ],
)
def test_custom_objective_keeps_its_task_when_loaded(labels, options, task, output_count, tmp_path):
    def objective(label, margin):
        return margin, margin * 0 + 1

    model = tb.train(ROWS.assign(y=labels), "y", objective=objective, n_estimators=0, **options)
    model.save(tmp_path / "model.json")
    for fitted in (model.fitted, tb.load(tmp_path / "model.json").fitted):
        assert (fitted.objective.task, fitted.objective.output_count) == (task, output_count)


CHURN = ROWS.assign(y=np.where(X + NOISE > 2, "churned", "stayed"))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (CHURN, {}, "positive_class='churned' or positive_class='stayed'"),
        (CHURN, {"objective": "binary:logistic"}, "positive_class='churned' or"),
        (CHURN, {"learner": "linear"}, "positive_class='churned' or"),
        (CHURN, {"positive_class": "left"}, "'left' is not a class"),
        (CHURN, {"positive_class": "churned", "objective": "multi:softprob"}, "no effect"),
        (ROWS.assign(y=X), {"positive_class": 1, "objective": "reg:squarederror"}, "no effect"),
    ],
)
def test_ambiguous_positive_class_is_rejected(rows, options, message):
    with pytest.raises(tb.TallyboostError, match=message):
        tb.train(rows, "y", **options)


def test_positive_class_persists_in_files_checkpoints_and_continued_models(tmp_path):
    CHURN.to_parquet(data := tmp_path / "churn.parquet")
    options = ["--label", "y", "--positive-class", "churned", "--n-estimators", "3"]
    output_options = [
        "--out",
        str(tmp_path / "model.json"),
        "--checkpoint",
        str(tmp_path / "saved"),
    ]
    assert main(["train", str(data), *options, *output_options]) == 0
    continued = tb.train(data, "y", init_model=tmp_path / "model.json")
    assert continued.classes == ["stayed", "churned"] and continued.predict(ROWS).mean() < 0.2
    for source in ({"init_model": continued}, {"checkpoint": tmp_path / "saved"}):
        with pytest.raises(tb.TallyboostError, match=r"positive_class.*'stayed'"):
            tb.train(data, "y", positive_class="stayed", **source)


@pytest.mark.parametrize("estimator", [tb.BoostedClassifier, tb.SymSGDClassifier])
@pytest.mark.parametrize("names", [("churned", "stayed"), ("Yes", "no")])
def test_estimators_keep_the_sorted_order(estimator, names):
    fitted = estimator().fit(ROWS, np.where(X + NOISE > 2, *names))
    assert tuple(fitted.classes_) == names and fitted.predict_proba(ROWS)[:, 0].mean() < 0.2


def exceeds_threshold(label, prediction):
    return (prediction > 1.7e9 + 5) & (label > 1.7e9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "reg:absoluteerror", "n_estimators": 50},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.8, "n_estimators": 50},
        {"objective": "reg:pseudohubererror", "n_estimators": 50},
        {"learner": "linear"},
    ],
)
@pytest.mark.parametrize("has_offset", [False, True])
def test_large_labels_fit_and_evaluate_like_centered_labels(
    device_type, options, has_offset, tmp_path
):
    town = INDEX % 40
    centered = ROWS.assign(town=town.astype(str), y=10 * X + town / 8 + NOISE)
    start = 1.7e9 + 3e7 * RANDOM.random(3000) * has_offset
    rows = centered.assign(y=centered.y + start, **({"start": start} if has_offset else {}))
    options = {"device": device_type, "eval_metric": ["rmse", "mae"], **options}
    expected = tb.train(centered, "y", valid=centered, **options)
    model = tb.train(rows, "y", valid=rows, offset="start" if has_offset else None, **options)
    model.save(tmp_path / "model.json")
    predictions = tb.load(tmp_path / "model.json").predict(rows)
    error = np.sqrt(np.mean((predictions - rows.y) ** 2))
    assert error == pytest.approx(expected.history["valid"]["rmse"][-1], rel=0.05)
    assert model.history["valid"]["rmse"][-1] == pytest.approx(error, rel=1e-4)
    scores = model.evaluate(rows, ["rmse", "calibration", exceeds_threshold], device=device_type)
    assert scores["rmse"] == pytest.approx(error, rel=1e-4)
    assert scores["calibration"] == pytest.approx(1, abs=1e-6)
    assert scores["exceeds_threshold"] == pytest.approx(
        exceeds_threshold(rows.y, predictions).mean(), abs=1e-3
    )


def test_every_output_preserves_precision_of_large_labels(clusters, tmp_path):
    rows = ROWS.assign(y=-4e11 + 10 * X)
    model, linear = (tb.train(rows, "y", device="cpu", **options) for options in LEARNERS)
    expected = model.predict(ROWS)
    model.predict_to_parquet(rows, tmp_path / "scores", client=clusters(2))
    for actual in (
        model.predict(X[:, None]),
        model.predict(ROWS, "margin"),
        model.predict(ROWS, "contributions").sum(axis=1),
        pd.read_parquet(tmp_path / "scores").prediction,
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    assert model.predict({"x": X[0]})[0] == expected[0]
    assert linear.intercept == pytest.approx(-4e11, abs=0.1, rel=0)
    first = tb.train(rows, "y", n_estimators=8, checkpoint=tmp_path / "saved", device="cpu")
    resumed = tb.train(rows, "y", n_estimators=20, checkpoint=tmp_path / "saved", device="cpu")
    assert serialize_model(resumed) == serialize_model(model)
    continued = tb.train(rows, "y", n_estimators=12, init_model=first, device="cpu")
    np.testing.assert_array_equal(continued.predict(ROWS), expected)
    with pytest.raises(tb.TallyboostError, match="float32"):
        model.export(tmp_path / "xgboost.json")


@pytest.mark.parametrize("objective", ["reg:gamma", lambda y, margin: (margin - y, y * 0 + 1)])
def test_large_labels_that_cannot_be_shifted_are_rejected(objective):
    with pytest.raises(tb.TallyboostError, match=r"'y' ranges from 16999.*Subtract a constant"):
        tb.train(ROWS.assign(y=1.7e9 + 10 * X), "y", objective=objective)


@pytest.mark.parametrize("estimator", [tb.BoostedClassifier, tb.SymSGDClassifier])
@pytest.mark.parametrize("names", [(0, 1), ("fraud", "legit")])
def test_estimator_continues_a_model_whose_positive_class_sorts_first(estimator, names):
    labels = np.where(X > 0, *names)
    options = {"learner": estimator._learner, "positive_class": names[0]}
    model = tb.train(ROWS.assign(y=labels), "y", **options)
    fitted = estimator().fit(ROWS, labels, init_model=model)
    assert fitted.score(ROWS, labels) > 0.98
    np.testing.assert_allclose(fitted.predict_proba(ROWS)[:, 0], fitted.model_.predict(ROWS))


@pytest.mark.parametrize("options", LEARNERS)
def test_label_of_fractions_as_text_is_rejected(options):
    with pytest.raises(tb.TallyboostError, match="'y' contains numbers as text"):
        tb.train(ROWS.assign(y=X.round(1).astype(str)), "y", **options)


def test_distant_clusters_of_large_labels_preserve_precision():
    rows = ROWS.assign(group=INDEX % 2, y=10 * X + NOISE + 1.7e9 + INDEX % 2 * 1e7)
    assert tb.train(rows, "y").evaluate(rows)["rmse"] < 3


@pytest.mark.parametrize("options", LEARNERS)
def test_offsets_that_an_unshifted_model_would_round_are_rejected(options):
    model = tb.train(ROWS.assign(start=0.0, y=X + NOISE), "y", offset="start", **options)
    with pytest.raises(tb.TallyboostError, match="cannot distinguish"):
        model.evaluate(ROWS.assign(start=1e9 * INDEX, y=X + NOISE + 1e9 * INDEX))
