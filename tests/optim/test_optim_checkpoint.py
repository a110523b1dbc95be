import errno
import json
import os

import numpy as np
import pytest

from tallyboost import TallyboostError
from tallyboost.optim import Optimizer

COMMON_OPTIONS = {
    "learning_rate": [
        {"name": "linear", "start": 0.01, "end": 0.1, "steps": 3},
        {"name": "cosine", "start": 0.1, "steps": 20},
    ],
    "weight_decay": 0.01,
    "decoupled_weight_decay": 0.02,
    "clip_norm": 3,
}


@pytest.fixture
def state_path(tmp_path):
    optimizer = Optimizer(np.ones(3), "adam")
    optimizer.step(np.arange(3))
    optimizer.save(tmp_path / "state.npz")
    return tmp_path / "state.npz"


def assert_rejected(path, message, weights=None, config="adam"):
    optimizer = Optimizer(np.zeros(3) if weights is None else weights, config)
    with pytest.raises(TallyboostError, match=message):
        optimizer.restore(path)
    assert optimizer.steps == 0 and not optimizer.weights.any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stop", [0, 2, 7])
@pytest.mark.parametrize(
    "rule",
    [{"name": name} for name in ("sgd", "adagrad", "adadelta", "adam")]
    + [{"name": "sgd", "momentum": 0.9, "nesterov": True}],
)
def test_restored_run_equals_uninterrupted_run(device, tmp_path, rule, stop, dtype):
    xp, config = device.xp, rule | COMMON_OPTIONS
    noise = xp.asarray(np.random.default_rng(0).normal(size=(12, 3, 4)))
    uninterrupted = Optimizer(xp.ones((3, 4), dtype), config)
    for step in range(12):
        if step == stop:
            uninterrupted.save(tmp_path / "state")
        uninterrupted.step(uninterrupted.weights + noise[step])

    weights = xp.zeros((3, 4), dtype, order="F")
    resumed = Optimizer(weights, config)
    resumed.restore(tmp_path / "state")
    for step in range(resumed.steps, 12):
        resumed.step(xp.asfortranarray(weights + noise[step]))
    assert device.to_host(weights).tobytes() == device.to_host(uninterrupted.weights).tobytes()


def test_state_moves_between_devices(device, state_path, tmp_path):
    optimizer = Optimizer(device.xp.zeros(3), "adam")
    optimizer.restore(state_path)
    optimizer.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == state_path.read_bytes()


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        (np.zeros(4), "adam", r"float64\(3,\), not .*float64\(4,\)"),
        (np.zeros(3, "float32"), "adam", "float64.*, not .*float32"),
        (np.zeros(3), "adagrad", "name='adam', not 'adagrad'"),
        (np.zeros(3), {"name": "adam", "beta1": 0.5}, "beta1=0.9, not 0.5"),
        (np.zeros(3), {"name": "adam", "learning_rate": 1}, "saved with learning_rate"),
    ],
)
def test_mismatched_state_is_rejected(state_path, weights, config, message):
    assert_rejected(state_path, message, weights, config)


def test_truncated_file_is_rejected(state_path):
    for length in reversed(range(state_path.stat().st_size)):
        os.truncate(state_path, length)
        assert_rejected(state_path, "truncated")


def test_corrupt_byte_is_rejected_or_has_no_effect(state_path):
    original, rejected_count = state_path.read_bytes(), 0
    expected = Optimizer(np.zeros(3), "adam")
    expected.restore(state_path)
    expected.step(np.ones(3))
    for index in range(len(original)):
        state_path.write_bytes(
            original[:index] + bytes([original[index] ^ 9]) + original[index + 1 :]
        )
        optimizer = Optimizer(np.zeros(3), "adam")
        try:
            optimizer.restore(state_path)
        except TallyboostError:
            rejected_count += 1
        else:
            optimizer.step(np.ones(3))
            assert optimizer.weights.tobytes() == expected.weights.tobytes()
    assert rejected_count > len(original) / 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, arrays: header.update(version=2), "version 2.*Upgrade"),
        (lambda header, arrays: header.update(version="1"), "corrupt"),
        (lambda header, arrays: header.update(format="other"), "not optimizer state"),
        (lambda header, arrays: header.update(parameters=[3]), "corrupt"),
        (lambda header, arrays: header["parameters"][0].update(steps=-1), "steps is -1"),
        (lambda header, arrays: header["parameters"][0].update(config=None), "corrupt"),
        (lambda header, arrays: header["parameters"][0]["arrays"].pop(), "saved with mean"),
        (lambda header, arrays: arrays.pop("0.mean"), "corrupt"),
        (lambda header, arrays: arrays["0.mean"].fill(np.nan), "not finite"),
        (lambda header, arrays: arrays.update({"0.mean": np.zeros(3, object)}), "allow_pickle"),
    ],
)
def test_malformed_or_newer_file_is_rejected(state_path, edit, message):
    with np.load(state_path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    edit(header, arrays)
    np.savez(state_path, header=json.dumps(header).encode(), **arrays)
    assert_rejected(state_path, message)


def test_missing_or_unrelated_file_is_rejected(tmp_path):
    assert_rejected(tmp_path / "other.npz", "Cannot read")
    np.savez(tmp_path / "other.npz", weights=np.ones(3))
    assert_rejected(tmp_path / "other.npz", "not optimizer state")


def test_failed_save_preserves_previous_file(state_path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = state_path.read_bytes()
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(TallyboostError, match=r"Cannot write .*No space"):
        Optimizer(np.zeros(3), "adam").save(state_path)
    assert state_path.read_bytes() == before and [*state_path.parent.iterdir()] == [state_path]
