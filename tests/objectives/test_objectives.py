"""Exact sums, and user-defined objectives and metrics."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from objective_support import (
    SingleWorkerReducer,
    compute_margins_and_scale,
    evaluate_metrics,
    make_objective,
    make_rows,
    run_gradient_kernels,
)

from tallyboost.collective.reductions import ExactSums
from tallyboost.exceptions import TallyboostError
from tallyboost.metrics.registry import parse_metric, resolve_metrics
from tallyboost.objectives.custom import CUSTOM_OBJECTIVE
from tallyboost.objectives.registry import OBJECTIVES, get_objective


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=50))
def test_sums_are_exact(device, values):
    repeated = device.xp.asarray(np.tile(np.array(values, np.float32), 2048))
    sums = ExactSums(device, 2)
    sums.add(1, len(repeated), repeated, repeated[:0])
    assert sums.allreduce_async(SingleWorkerReducer())() == [0, 2048 * math.fsum(values)]


def make_random_rows(device, output_count=1, row_count=100):
    random = np.random.default_rng(0)
    label, margin = (
        random.integers(0, max(output_count, 2), row_count),
        random.normal(size=(output_count, row_count)),
    )
    return make_rows(
        device,
        label,
        margin,
        random.random(row_count),
        [row_count // 4, row_count - row_count // 4],
    )


def test_custom_objective_is_weighted_and_cannot_modify_page(device):
    def squared(label, margin):
        margin -= label
        label[:] = 1
        return margin, label

    rows, objective = make_random_rows(device), make_objective(squared)
    expected = run_gradient_kernels(device, OBJECTIVES["reg:squarederror"], rows)
    for _ in range(2):
        np.testing.assert_array_equal(run_gradient_kernels(device, objective, rows), expected)
    assert (objective.name, objective.is_custom, objective.is_capturable) == ("custom", True, False)
    assert compute_margins_and_scale(device, objective, [rows]) == ((0,), 1)


def test_custom_objective_supports_multiple_outputs(device):
    def softmax(label, margin):
        probability = np.exp(margin) / np.exp(margin).sum(axis=1, keepdims=True)
        return probability - (label[:, None] == device.xp.arange(3)), 1.5 * probability * (
            1 - probability
        )

    rows = make_random_rows(device, 3)
    custom, builtin = make_objective(softmax, 3), make_objective("multi:softprob", 3)
    expected = run_gradient_kernels(device, builtin, rows)
    np.testing.assert_allclose(run_gradient_kernels(device, custom, rows), expected, atol=1e-6)
    assert evaluate_metrics(device, custom, [rows]) == evaluate_metrics(device, builtin, [rows])


def test_custom_objective_receives_offsets_if_declared(device):
    received = []

    def objective(label, margin, offsets=None):
        received.append(None if offsets is None else offsets.tolist())
        return margin, label

    for rows in make_random_rows(device), make_rows(device, [1], [1]), make_rows(device, [], []):
        run_gradient_kernels(device, make_objective(objective), rows)
    assert received == [[0, 25, 100], None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda label, margin: margin, "must return two arrays"),
        (lambda label, margin: (margin[1:], label), r"gradients of shape \(99,\), not \(100,\)"),
        (lambda label, margin: (margin, 1.0), r"hessians of shape \(\)"),
        (lambda label, margin: (margin * np.nan, label), "gradients that are NaN"),
        (lambda label, margin: (margin, label.astype(float) * 1e300), "hessians .* infinite"),
        (lambda label, margin: (margin, -label), "negative hessian, -1"),
        (lambda label, margin: ("a", label), "not numbers"),
    ],
)
def test_invalid_objective_result_is_rejected(device, function, message):
    with pytest.raises(TallyboostError, match=message):
        run_gradient_kernels(device, make_objective(function), make_random_rows(device))


def test_loaded_custom_objective_predicts_margins_but_cannot_train(device):
    assert get_objective("custom") is CUSTOM_OBJECTIVE and "custom" not in OBJECTIVES
    assert (
        CUSTOM_OBJECTIVE.transform_margins(device, device.xp.full((2, 1), -3, np.float32)).tolist()
        == [[-3]] * 2
    )
    with pytest.raises(TallyboostError, match="pass its function"):
        run_gradient_kernels(device, CUSTOM_OBJECTIVE, make_random_rows(device))


def test_custom_metric_is_weighted_mean_after_inverse_link(device):
    def distance(label, prediction):
        prediction -= label
        label[:] = 9
        return abs(prediction)

    pages = [make_random_rows(device, row_count=row_count) for row_count in (100, 7)]
    actual = evaluate_metrics(device, OBJECTIVES["binary:logistic"], pages, distance, "mae")
    assert actual["distance"] == pytest.approx(actual["mae"], rel=1e-6)


def test_custom_metric_receives_column_per_class_and_supports_maximize(device):
    def accuracy(label, prediction):
        return prediction.argmax(axis=1) == label

    objective = make_objective("multi:softprob", 3)
    actual = evaluate_metrics(device, objective, [make_random_rows(device, 3)], accuracy, "merror")
    assert actual["accuracy"] == pytest.approx(1 - actual["merror"])
    assert parse_metric(accuracy).get_signed_score(1) == -1
    accuracy.maximize = True
    assert parse_metric(accuracy).get_signed_score(1) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda label, prediction: prediction.mean(), "one value per row"),
        (lambda label, prediction: 0.5, "one value per row"),
        (lambda label, prediction: label[:, None], r"shape \(100, 1\)"),
        (lambda label, prediction: label * np.nan, "NaN"),
    ],
)
def test_invalid_metric_result_is_rejected(device, function, message):
    with pytest.raises(TallyboostError, match=message):
        evaluate_metrics(device, CUSTOM_OBJECTIVE, [make_random_rows(device)], function)


def test_duplicate_metric_names_are_rejected():
    with pytest.raises(TallyboostError, match="Two metrics are named <lambda>"):
        resolve_metrics([lambda y, p: y, lambda y, p: p], CUSTOM_OBJECTIVE, False)
