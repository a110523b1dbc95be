"""The combiners, against SGD written out in NumPy."""

import numpy as np
import pytest
from linear_support import make_design_matrices, train_linear
from support import make_table

from tallyboost.engine.linear import solver, symsgd
from tallyboost.engine.linear.minibatches import MinibatchSchedule
from tallyboost.engine.linear.sgd import StepSizes

RATE, L2, PARTITIONS, INTERVAL = 0.01, 12.0, 4, 50
TABLE = make_table(600, 5, "regression")
X = np.column_stack([make_design_matrices(TABLE, TABLE)[0], np.ones(600)])
Y = TABLE["label"].to_numpy()


def run_sgd(weights, rows, rate):
    decay = np.append(np.full(5, 1 - rate * L2 / len(Y)), 1)
    for row in rows:
        weights = decay * weights - rate * (X[row] @ weights - Y[row]) * X[row]
    return weights


@pytest.mark.parametrize("combine", ["sound", "average"])
def test_combiner_matches_sequential_or_averaged_sgd(device_type, combine):
    weights, steps = np.append(np.zeros(5), Y.mean()), len(Y) // (PARTITIONS * INTERVAL)
    for step, minibatches in enumerate(
        np.arange(len(Y)).reshape(-1, steps, PARTITIONS).transpose(1, 2, 0)
    ):
        rate = RATE * 4 / (4 + step)
        if combine == "sound":
            weights = run_sgd(weights, minibatches.ravel(), rate)
        else:
            weights = np.mean([run_sgd(weights, rows, rate) for rows in minibatches], axis=0)
    params = {"partitions": PARTITIONS, "combine_interval": INTERVAL, "shuffle": False}
    model = train_linear(
        TABLE, epochs=1, learning_rate=RATE, l2=L2, combine=combine, device=device_type, **params
    )
    np.testing.assert_allclose(model.fitted.weights[0], weights, atol=3e-6)


def test_the_projected_combiner_is_unbiased():
    random, feature_count = np.random.default_rng(0), symsgd.MAX_EXACT_FEATURES + 6
    jacobian = np.eye(feature_count)
    for row in random.standard_normal((30, feature_count)):
        jacobian -= 0.005 * np.outer(row, row @ jacobian)
    start, first, second = random.standard_normal((3, 1, feature_count))
    exact, deltas = second - start + (first - start) @ jacobian.T, []
    for seed in range(4000):
        probes = symsgd.sample_probes(feature_count, [seed])
        models = [np.vstack([final, probes @ jacobian.T]) for final in (first, second)]
        deltas.append(symsgd.combine_models(start, probes, models))
    error = np.std(deltas, axis=0) / np.sqrt(len(deltas))
    assert (
        len(probes) < feature_count / 4 and (abs(np.mean(deltas, axis=0) - exact) < 4 * error).all()
    )
    # The test has power: without the combiner, the result is many standard errors away.
    assert np.median(abs(first + second - 2 * start - exact) / error) > 10


def test_auto_falls_back_to_averaging_when_the_loss_increases(monkeypatch):
    run_steps, sound_flags = solver.LinearSolver._run_steps, []

    def run_diverging_steps(self, last, sizes: StepSizes, count):
        weights, optimizer = run_steps(self, last, sizes, count)
        sound_flags.extend([sizes.is_sound] * bool(last.epoch))
        return weights * (30 if sizes.is_sound and last.epoch else 1), optimizer

    monkeypatch.setattr(solver.LinearSolver, "_run_steps", run_diverging_steps)
    losses = train_linear(TABLE, valid=TABLE, learning_rate=0.001, l2=0).history["valid"]["rmse"]
    assert sound_flags[0] and not any(sound_flags[1:]) and losses[0] == losses[1] > losses[-1]


@pytest.mark.parametrize("row_count", [1, 7, 96, 1000, 1001])
def test_every_row_has_a_distinct_minibatch_position(device, row_count):
    schedule = MinibatchSchedule(row_count, 3, 4, seed=5, is_shuffled=True)
    batch_indices = device.to_host(schedule.assign_rows(device, 0, row_count))
    assert (
        len({*zip(batch_indices, np.arange(row_count) // schedule.batch_count, strict=True)})
        == row_count
    )
    assert (
        np.bincount(batch_indices, minlength=12) == schedule.compute_batch_sizes(device).ravel()
    ).all()
