"""The SymSGD combiner, which merges parallel SGD runs as if they had run sequentially.

Beside its model, each run applies its linearized steps to probe vectors. A probe p becomes M p,
where M is the Jacobian of the run's final weights with respect to its initial weights.
"""

from __future__ import annotations

import numpy as np

MAX_EXACT_FEATURES = 64  # up to this many, the probes are the identity and yield M exactly
PROBE_COUNT = 12


def sample_probes(feature_count: int, seed: list[int]) -> np.ndarray:
    """Draw rows of `feature_count` from `seed` whose outer products sum to the identity.

    The sum is exact up to MAX_EXACT_FEATURES, and otherwise holds in expectation.
    """
    if feature_count <= MAX_EXACT_FEATURES:
        return np.eye(feature_count, dtype=np.float32)
    signs = np.random.RandomState(seed).choice([-1, 0, 0, 0, 0, 1], (PROBE_COUNT, feature_count))
    return (signs * np.sqrt(3 / PROBE_COUNT)).astype(np.float32)


def combine_models(start: np.ndarray, probes: np.ndarray, models: list[np.ndarray]) -> np.ndarray:
    """Return the delta from the (outputs, features) `start` that combines `models` in order.

    Each model has a row per output, followed by the transformed `probes` of each output. Only M - I
    is projected on the probes. It is small, so the projection error is small too.
    """
    output_count, delta = len(start), np.zeros(start.shape)
    for model in models:
        probe_deltas = model[output_count:].reshape(output_count, *probes.shape) - probes
        # Not matmul, whose rounding depends on BLAS's thread count.
        projections = (delta[:, None] * probes).sum(axis=2, keepdims=True)
        delta += (model[:output_count] - start) + (probe_deltas * projections).sum(axis=1)
    return delta
