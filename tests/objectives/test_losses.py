"""Pointwise objectives: gradients, link functions, base margins and label domains."""

import pickle

import numpy as np
import pytest
import xgboost
from objective_support import (
    LARGE_ROW_COUNT,
    compute_margins_and_scale,
    make_objective,
    make_rows,
    run_gradient_kernels,
)
from scipy.special import expit, log_softmax, softmax

from tallyboost.data.labels import LabelStatistics
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives.registry import OBJECTIVES, get_objective, list_objectives

LOSS_OPTIONS = {"quantile_alpha": 0.8, "huber_slope": 2.0, "tweedie_variance_power": 1.2}
LOSSES = {
    "reg:squarederror": lambda m, y: (m - y) ** 2 / 2,
    "reg:absoluteerror": lambda m, y: abs(m - y),
    "reg:quantileerror": lambda m, y: np.where(y > m, 0.8, -0.2) * (y - m),
    "reg:pseudohubererror": lambda m, y: 4 * np.sqrt(1 + ((m - y) / 2) ** 2),
    "count:poisson": lambda m, y: np.exp(m) - y * m,
    "reg:gamma": lambda m, y: y * np.exp(-m) + m,
    "reg:tweedie": lambda m, y: np.exp(0.8 * m) / 0.8 + y * np.exp(-0.2 * m) / 0.2,
    "reg:logistic": lambda m, y: np.logaddexp(0, m) - y * m,
    "binary:logistic": lambda m, y: 3 * y * np.logaddexp(0, -m) + (1 - y) * np.logaddexp(0, m),
}
LOG_LINKED = ["count:poisson", "reg:gamma", "reg:tweedie"]
STEP = 1e-4


def make_configured(name):
    return make_objective(
        name, scale_pos_weight=3 if name == "binary:logistic" else 1, **LOSS_OPTIONS
    )


def sample_rows(name, rows=2000):
    """Return labels, margins and weights that are exactly representable in float32."""
    random = np.random.default_rng(0)
    label = random.random(rows) ** 2 if "logistic" in name else random.lognormal(size=rows)
    arrays = label, 2 * random.standard_normal(rows), random.random(rows)
    return [array.astype(np.float32).astype(float) for array in arrays]


def differentiate(loss):
    low, middle, high = loss(-STEP), loss(0), loss(STEP)
    return (high - low) / (2 * STEP), (high - 2 * middle + low) / STEP**2


@pytest.mark.parametrize("weighted", [False, True])
def test_default_losses_on_many_rows(device, weighted):
    random = np.random.default_rng(0)
    margin = (8 * random.standard_normal(LARGE_ROW_COUNT)).astype(np.float32).astype(float)
    label = random.integers(0, 2, LARGE_ROW_COUNT)
    weight = random.random(LARGE_ROW_COUNT) if weighted else np.ones(LARGE_ROW_COUNT)
    rows = make_rows(device, label, margin, weight if weighted else ())
    squared = np.stack([margin - label, np.ones(LARGE_ROW_COUNT)], axis=1) * weight[:, None]
    actual = run_gradient_kernels(device, OBJECTIVES["reg:squarederror"], rows)
    np.testing.assert_allclose(actual, squared, rtol=1e-6)
    actual, probability = (
        run_gradient_kernels(device, OBJECTIVES["binary:logistic"], rows),
        expit(margin),
    )
    np.testing.assert_allclose(actual[:, 0], (probability - label) * weight, atol=3e-7)
    hessian = np.maximum(probability / (1 + np.exp(margin)), 1e-16) * weight
    np.testing.assert_allclose(actual[:, 1], hessian, rtol=2e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_are_the_derivatives_of_the_losses(device, name):
    label, margin, weight = sample_rows(name)
    scale = (
        1e-12 if make_configured(name).leaf_quantile else 1.0
    )  # the width over which signs are smoothed
    actual = run_gradient_kernels(
        device, make_configured(name), make_rows(device, label, margin, weight), scale
    )
    gradient, hessian = differentiate(lambda step: weight * LOSSES[name](margin + step, label))
    np.testing.assert_allclose(actual[:, 0], gradient, rtol=1e-5, atol=1e-5)
    assert (actual[:, 1] > 0).all()
    if make_configured(name).leaf_quantile:
        np.testing.assert_array_equal(actual[:, 1], weight)
        return
    if name in [*LOG_LINKED, "reg:pseudohubererror"]:  # hessians are exact only at zero residual
        margin = np.log(label) if name in LOG_LINKED else label
        actual = run_gradient_kernels(
            device, make_configured(name), make_rows(device, label, margin, weight)
        )
        _, hessian = differentiate(lambda step: weight * LOSSES[name](margin + step, label))
    np.testing.assert_allclose(actual[:, 1], hessian, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 7])
def test_softmax_gradients(device, class_count):
    random = np.random.default_rng(0)
    rows = LARGE_ROW_COUNT if class_count == 2 else 3000
    margin = (3 * random.standard_normal((class_count, rows))).astype(np.float32).astype(float)
    margin[:, 0] = 1e4 * np.arange(class_count)
    label, weight = random.integers(0, class_count, rows), random.random(rows)
    objective = make_objective("multi:softprob", class_count)
    page = make_rows(device, label, margin, weight)
    for actual, one_hot in zip(
        run_gradient_kernels(device, objective, page), np.eye(class_count), strict=True
    ):
        gradient, hessian = differentiate(
            lambda step, one_hot=one_hot: (
                -weight * log_softmax(margin + step * one_hot[:, None], 0)[label, np.arange(rows)]
            )
        )
        np.testing.assert_allclose(actual[:, 0], gradient, atol=1e-6)
        np.testing.assert_allclose(
            actual[1:, 1], hessian[1:] * class_count / (class_count - 1), atol=1e-5
        )
    values = device.to_host(objective.transform_margins(device, page.margin))
    np.testing.assert_allclose(values, softmax(margin, 0), rtol=1e-5, atol=1e-20)


@pytest.mark.parametrize("name", LOG_LINKED)
def test_log_links_take_finite_bounded_steps(device, name):
    label, margin = np.meshgrid([1e-20, 1, 1e30], [-1e30, -200, -50, 0, 50, 200, 1e30])
    rows = make_rows(device, label.ravel(), margin.ravel())
    gradient, hessian = run_gradient_kernels(device, make_configured(name), rows).T
    assert np.isfinite(hessian).all() and (np.abs(gradient) <= 3.00001 * hessian).all()
    values = device.to_host(make_configured(name).transform_margins(device, rows.margin))
    np.testing.assert_allclose(values[0], np.exp(margin.ravel().clip(-87, 87)), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "link"), [("reg:gamma", np.exp), ("reg:logistic", expit), ("rank:map", np.array)]
)
def test_links(device, name, link):
    margin = np.linspace(-50, 50, 10_001, dtype=np.float32)[None]
    values = device.xp.array(margin)
    OBJECTIVES[name].transform_margins(device, values)
    np.testing.assert_allclose(device.to_host(values), link(margin.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e4, 1e9, 1e12])
def test_huber_converges_at_any_scale_despite_outliers(device, scale):
    """Uses XGBoost's tree learner, with the same default penalties."""
    random = np.random.default_rng(0)
    x = random.integers(0, 8, 2000)
    true_values = scale * (100 + x**2.0)
    label = true_values + scale * random.standard_normal(2000) * np.where(
        np.arange(2000) % 20, 1, 1e6
    )
    objective = make_objective("reg:pseudohubererror")
    (base,), factor = compute_margins_and_scale(
        device, objective, [make_rows(device, label, 0 * label)]
    )

    def compute_gradients(margin, _):
        return tuple(
            run_gradient_kernels(device, objective, make_rows(device, label, margin), factor).T
        )

    data = xgboost.DMatrix(x[:, None], nthread=1)
    model = xgboost.train({"base_score": base, "nthread": 1}, data, 60, obj=compute_gradients)
    assert np.abs(model.predict(data) - true_values).max() < 0.3 * scale


@pytest.mark.parametrize("name", LOSSES)
def test_base_margin_minimizes_loss(device, name):
    label, _, weight = sample_rows(name)
    pages = [make_rows(device, label[k::2], 0 * label[k::2], weight[k::2]) for k in range(2)]
    (base,), _ = compute_margins_and_scale(device, make_configured(name), pages)
    assert base == np.float32(base).item()
    loss = LOSSES["reg:absoluteerror" if "huber" in name else name]
    low, optimum, high = (weight @ loss(base + step, label) for step in (-STEP, 0, STEP))
    assert optimum < min(low, high)
    offset = sample_rows(name)[1] / 2 + 3
    pages = [make_rows(device, label, offset, weight)]
    (base,), _ = compute_margins_and_scale(device, make_configured(name), pages, has_offset=True)
    low, optimum, high = (weight @ loss(offset + base + step, label) for step in (-STEP, 0, STEP))
    assert optimum < min(low, high)


def test_softmax_base_margins_are_log_priors(device):
    rows = make_rows(device, [0, 1, 1, 3], np.zeros((4, 4)), [1, 2, 3, 4])
    base, _ = compute_margins_and_scale(device, make_objective("multi:softprob", 4), [rows])
    np.testing.assert_allclose(softmax(base), [0.1, 0.5, 0, 0.4], atol=1e-6)
    assert sum(base) == pytest.approx(0, abs=1e-5)


def test_link_is_applied_to_base_score(device):
    pages = [make_rows(device, [0], [0])]
    assert compute_margins_and_scale(device, make_configured("count:poisson"), pages, np.e, True)[
        0
    ] == (1,)
    assert compute_margins_and_scale(device, make_configured("count:poisson"), pages)[0] == (
        pytest.approx(-69, abs=1),
    )
    for name, score, expected in [
        ("count:poisson", 0, "finite and above 0"),
        ("binary:logistic", 1, "a probability"),
        ("reg:squarederror", 1e39, "finite"),
    ]:
        with pytest.raises(TallyboostError, match=f"base_score must be {expected} for {name}"):
            compute_margins_and_scale(device, make_configured(name), pages, score)


@pytest.mark.parametrize(
    ("name", "options", "valid", "invalid", "expected"),
    [
        ("reg:gamma", {}, 1e-9, 0, "labels above 0"),
        ("count:poisson", {}, 0, -1, "labels of 0 or more"),
        ("reg:tweedie", {}, 0, -1, "labels of 0 or more"),
        ("reg:logistic", {}, 0.5, 2, "labels from 0 to 1"),
        ("rank:map", {}, 1, 2, "integer labels from 0 to 1"),
        ("rank:ndcg", {}, 31, 0.5, "integer labels from 0 to 31"),
        ("rank:ndcg", {"label_gain": (0, 1, 5)}, 2, 3, "integer labels from 0 to 2 .*label_gain."),
        ("rank:ndcg", {"ndcg_exp_gain": False}, 99.5, -1, "labels of 0 or more"),
    ],
)
def test_error_names_label_outside_domain(name, options, valid, invalid, expected):
    def check_label(label):
        extreme = label, "a.parquet"
        statistics = LabelStatistics(extreme, extreme, extreme if label % 1 else None)
        make_objective(name, **options).domain.check_labels(statistics, "y", name)

    check_label(valid)
    with pytest.raises(
        TallyboostError, match=f"{expected}, but column 'y' of a.parquet contains {invalid}"
    ):
        check_label(invalid)


@pytest.mark.parametrize(
    "option",
    [
        {"quantile_alpha": 1},
        {"huber_slope": 0},
        {"tweedie_variance_power": 2},
        {"lambdarank_pair_method": "all"},
        {"lambdarank_num_pair_per_sample": 0},
        {"label_gain": (0, 2, 1)},
        {"scale_pos_weight": 2},
    ],
)
def test_error_names_invalid_option(option):
    with pytest.raises(TallyboostError, match=next(iter(option))):
        make_objective("rank:ndcg", **option)


@pytest.mark.parametrize(
    ("name", "learner"), [("binary:hinge", "trees"), ("reg:gamma", "linear"), ("custom", "linear")]
)
def test_objective_of_another_learner_is_unknown(name, learner):
    assert name not in list_objectives(learner)
    with pytest.raises(KeyError, match=name):
        get_objective(name, learner)


def test_multiple_outputs_do_not_imply_a_multiclass_task():
    objective = get_objective("reg:quantileerror")
    assert not objective.with_task(objective.task, 3).is_multiclass


@pytest.mark.parametrize("name", [*list_objectives("trees"), "custom"])
def test_objectives_round_trip_through_pickle(name):
    objective = make_objective(name, 3 if get_objective(name).is_multiclass else 1, **LOSS_OPTIONS)
    assert pickle.loads(pickle.dumps(objective)) == objective
