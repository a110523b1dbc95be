import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tallyboost import TallyboostError
from tallyboost.optim import Optimizer

TESTS = Path(__file__).parent
RECORDED = [
    pytest.param(record, case, id=f"{library}-{index}-{case['config']['name']}")
    for library in ("torch", "optax")
    for record in [json.loads((TESTS / "recorded" / f"optim_{library}.json").read_text())]
    for index, case in enumerate(record["cases"])
]
RULES = [
    {"name": "sgd", "learning_rate": 0.1},
    {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9, "nesterov": True},
    {"name": "adagrad", "learning_rate": 1},
    {"name": "adadelta", "epsilon": 0.01},
    {"name": "adam", "learning_rate": 0.1},
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-6)])
@pytest.mark.parametrize(("record", "case"), RECORDED)
def test_every_step_matches_the_recorded_library(device, record, case, dtype, tolerance):
    weights = device.xp.asarray(record["start"], dtype)
    optimizer = Optimizer(weights, case["config"])
    for gradient, expected in zip(record["gradients"], case["weights"], strict=True):
        optimizer.step(device.xp.asarray(gradient))
        np.testing.assert_allclose(device.to_host(weights), expected, tolerance, tolerance)


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("config", RULES)
def test_every_rule_converges_to_minimum(device, config, shape):
    weights = device.xp.zeros(shape, "float32")
    optimizer = Optimizer(weights, {**config, "clip_norm": 5, "clip_value": 2.5})
    for _ in range(300):
        optimizer.step(weights - 3)
    np.testing.assert_allclose(device.to_host(weights), 3, atol=1e-3)
    assert optimizer.steps == 300


@pytest.mark.parametrize("config", RULES)
def test_view_is_updated_in_place_and_gradient_is_unmodified(device, config):
    matrix, gradient = device.xp.zeros((3, 2)), device.xp.ones(3)
    optimizer = Optimizer(matrix[:, 1], {**config, "clip_norm": 1, "weight_decay": 0.1})
    optimizer.step(gradient)
    optimizer.step(gradient)
    assert (matrix[:, 0] == 0).all() and (matrix[:, 1] < 0).all() and (gradient == 1).all()


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e300)])
def test_clip_norm_handles_gradients_whose_squares_overflow(device, dtype, size):
    weights = device.xp.zeros(2, dtype)
    optimizer = Optimizer(weights, {"name": "sgd", "learning_rate": 1, "clip_norm": 1})
    optimizer.step(device.xp.asarray([3 * size, -4 * size], dtype))
    optimizer.step(device.xp.zeros(2, dtype))
    np.testing.assert_allclose(device.to_host(weights), [-0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.5, [0.5, 0.5]),
        ({"name": "linear", "start": 1, "steps": 2}, [1, 0.5, 0, 0]),
        ({"name": "cosine", "start": 5, "end": 1, "steps": 3}, [5, 4, 2, 1, 1]),
        ({"name": "inverse_root", "start": 1}, [1, 2**-0.5, 3**-0.5, 0.5]),
        ({"name": "inverse_root", "start": 1, "timescale": 2}, [1, 1.5**-0.5, 2**-0.5]),
        (
            [
                {"name": "linear", "start": 0, "end": 1, "steps": 2},
                {"name": "constant", "value": 3, "steps": 2},
                {"name": "inverse_root", "start": 2, "steps": 2},
                0.25,
            ],
            [0, 0.5, 3, 3, 2, 2**0.5, 0.25, 0.25],
        ),
    ],
)
def test_schedules(schedule, expected):
    optimizer = Optimizer(np.zeros(1), {"name": "sgd", "learning_rate": schedule})
    for rate in expected:
        assert optimizer.learning_rate == pytest.approx(rate)
        optimizer.step(np.ones(1))
    assert optimizer.weights[0] == pytest.approx(-sum(expected))


@pytest.mark.parametrize(
    "config", ["adam", *RULES, {"name": "adam", "beta1": np.float32(0.5), "clip_norm": np.int8(1)}]
)
def test_config_round_trips_through_json(config):
    resolved = Optimizer(np.zeros(1), config).config
    assert Optimizer(np.zeros(1), json.loads(json.dumps(resolved))).config == resolved


def make_sgd_config(schedule):
    return {"name": "sgd", "learning_rate": schedule}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("adamm", "Did you mean 'adam'"),
        ("SGD", "Did you mean 'sgd'"),
        (None, "a name or a dict"),
        ({"learning_rate": 1}, "with a 'name'"),
        ({"name": ["sgd"]}, "optimizer name must be a string"),
        ({"name": "sgd", "momentun": 0.9}, "Did you mean 'momentum'"),
        ({"name": "adam", "momentum": 0.9}, "adam has no parameter 'momentum'"),
        ({"name": "sgd", "nesterov": True}, "requires momentum"),
        ({"name": "sgd", "momentum": 0.9, "nesterov": 1}, "nesterov must be True or False"),
        ({"name": "sgd", "momentum": False}, "momentum must be"),
        ({"name": "adam", "beta2": 1}, "beta2 must be"),
        ({"name": "adam", "beta1": None}, "beta1 must be"),
        ({"name": "adam", "epsilon": 0}, "epsilon must be"),
        ({"name": "adam", "clip_norm": "1"}, "clip_norm must be"),
        ({"name": "adam", "weight_decay": 10**400}, "weight_decay must be"),
        (make_sgd_config(-1), "learning_rate must be"),
        (make_sgd_config(float("nan")), "learning_rate must be"),
        (make_sgd_config(float("inf")), "learning_rate must be"),
        (make_sgd_config([]), "at least one stage"),
        (make_sgd_config([0.1, 0.2]), "but the last needs 'steps'"),
        (make_sgd_config({"name": "cosin"}), "Did you mean 'cosine'"),
        (make_sgd_config({"name": "cosine", "start": 1}), "requires the parameter 'steps'"),
        (make_sgd_config({"name": "linear", "start": 1, "step": 2}), "Did you mean 'steps'"),
        (make_sgd_config({"name": "linear", "start": 1, "steps": 0}), "steps must be"),
        (make_sgd_config({"name": "linear", "start": 1, "steps": 1.5}), "steps must be"),
    ],
)
def test_invalid_configs_are_rejected(config, message):
    with pytest.raises(TallyboostError, match=message):
        Optimizer(np.zeros(1), config)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1.0], "NumPy or CuPy array, not list"),
        (np.arange(3), "float32 or float64, not int64"),
        (np.zeros(3, "float16"), "not float16"),
        (np.broadcast_to(0.0, 3), "writable"),
        (np.float64(0), "writable"),
        (np.array([np.nan]), "NaN"),
    ],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(TallyboostError, match=message):
        Optimizer(weights, "sgd")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1.0], {}, r"shape \(1,\), but the weights have \(2,\)"),
        ([1.0, np.nan], {}, "gradient contains NaN"),
        ([1.0, np.inf], {"clip_value": 1}, "gradient contains NaN or infinity"),
        ([1.0, 1e300], {}, "infinity as float32"),
        ([1.0, 1e30], {}, "Step 2 would produce NaN or infinity"),
        ([1.0, 1j], {}, "real numbers"),
    ],
)
def test_rejected_gradient_has_no_effect(device, tmp_path, values, options, message):
    optimizer = Optimizer(device.xp.ones(2, "float32"), {"name": "adam", **options})
    optimizer.step(device.xp.ones(2))
    optimizer.save(tmp_path / "before")
    with pytest.raises(TallyboostError, match=message):
        optimizer.step(device.xp.asarray(values))
    optimizer.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


@pytest.mark.gpu
def test_gradient_from_other_array_module_is_rejected():
    import cupy

    for weights_module, gradient_module in [(np, cupy), (cupy, np)]:
        with pytest.raises(TallyboostError, match=f"is a {gradient_module.__name__} array"):
            Optimizer(weights_module.zeros(1), "sgd").step(gradient_module.ones(1))


def test_importing_needs_neither_dask_nor_cupy():
    code = "import sys, tallyboost.optim; print({'dask', 'distributed', 'cupy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_documentation_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, namespace = (TESTS.parents[1] / "docs" / "optim.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, namespace)
    np.testing.assert_allclose(namespace["weights"], namespace["truth"], atol=0.01)
    np.testing.assert_allclose(namespace["fitted"], namespace["truth"], atol=0.01)
