"""L-BFGS steps, from the full gradients that epochs compute.

SGD converges slowly if a few rows dominate a column, as with monetary amounts: its learning rate
must suit those rows, and is too low for the others. L-BFGS estimates the curvature instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

MAX_HISTORY_SIZE, MIN_HISTORY_SIZE = 40, 6
MAX_HISTORY_VALUES = 1 << 20  # weights; the history is sent to the client after each epoch
MAX_LINE_SEARCH_STEPS = 6
MAX_STEP_FACTOR = 16.0


def get_history_size(weights: np.ndarray) -> int:
    """Return the number of points to retain for `weights`; 0 if they are too large for L-BFGS."""
    size = min(MAX_HISTORY_VALUES // weights.size, MAX_HISTORY_SIZE)
    return size * (size >= MIN_HISTORY_SIZE)


def extend_history(
    history: np.ndarray | None, weights: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Append `weights` and their `gradient` to the float32 (points, 2, weight_count) `history`."""
    point = np.stack([weights.ravel(), gradient.ravel()], dtype=np.float32)[None]
    if history is None:
        return point
    has_changed = not np.array_equal(history[-1, 0], point[0, 0])
    return (
        np.concatenate([history, point])[-get_history_size(weights) :] if has_changed else history
    )


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    return float((left * right).sum())  # the summation order of BLAS depends on its threads


def _compute_direction(history: np.ndarray, curvature: float) -> np.ndarray:
    changes = np.diff(history.astype(np.float64), axis=0)
    # In the usual notation: s is a change in the weights, and y the change in the gradient.
    pairs = [(s, y, sy) for s, y in changes if (sy := _dot(s, y)) > 0]
    direction, alphas = -history[-1, 1].astype(np.float64), []
    for s, y, sy in reversed(pairs):
        alphas.append(_dot(s, direction) / sy)
        direction -= alphas[-1] * y
    direction *= pairs[-1][2] / _dot(pairs[-1][1], pairs[-1][1]) if pairs else 1 / curvature
    for s, y, sy in pairs:
        direction += (alphas.pop() - _dot(y, direction) / sy) * s
    return direction


def run_line_search(
    history: np.ndarray,
    start: np.ndarray,
    loss: float,
    curvature: float,
    evaluate_loss: Callable[[np.ndarray], float],
) -> tuple[np.ndarray, float]:
    """Return the best weights along the L-BFGS direction, and their loss by `evaluate_loss`.

    `start` is the last point of `history`, and `loss` its loss. `curvature` scales the direction if
    `history` has no pair of positive curvature.
    """
    direction = _compute_direction(history, curvature)
    slope, step_size, best = _dot(direction, history[-1, 1]), 1.0, (start, loss)
    for _ in range(MAX_LINE_SEARCH_STEPS * (slope < 0)):
        with np.errstate(over="ignore"):
            weights = (start + step_size * direction.reshape(start.shape)).astype(np.float32)
        trial_loss, has_improved = evaluate_loss(weights), best[1] < loss
        if trial_loss < best[1]:
            best = weights, trial_loss
        elif has_improved:
            break
        # The minimum of the interpolating parabola is at this multiple of the step size.
        quadratic_term = trial_loss - loss - slope * step_size
        factor = -slope * step_size / (2 * quadratic_term) if quadratic_term > 0 else math.inf
        if trial_loss < loss and factor < 2:
            break
        step_size *= min(max(factor, 1 / MAX_STEP_FACTOR), MAX_STEP_FACTOR)
    return best
