"""Detects categorical features that determine the class, as a session id can.

Their weights would separate the training rows, and leave no gradient for the other features.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.data.block import Block
from tallyboost.data.values import MISSING_KEY

MAX_SAMPLE_ROWS, MAX_SAMPLE_KEYS = 1 << 15, 1 << 20
CONSECUTIVE_SAMPLE_ROWS = 16  # sampled together, since the rows of one category are often adjacent
MIN_LEAKAGE_CATEGORIES = 17
MIN_DISCORDANT_PAIRS = 20  # of rows with one category and two classes, if the two were independent
MAX_DISCORDANT_RATIO = 0.25  # of that expectation


class LabelLeakageDetector:
    """Samples the labels and categories of the same dataset rows, whichever worker reads them."""

    def __init__(self, communicator: Communicator, row_count: int, feature_count: int) -> None:
        self._communicator = communicator
        sample_rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_KEYS // max(feature_count, 1))
        self._stride = -(-row_count // sample_rows) * CONSECUTIVE_SAMPLE_ROWS
        # By feature: each block's first row, category keys and labels.
        self._samples: dict[str, list[tuple[int, np.ndarray, np.ndarray]]] = defaultdict(list)

    def add_block(self, block: Block, features: Sequence[str]) -> None:
        """Sample `block`, whose `category_keys` are those of `features`."""
        device = self._communicator.device
        starts = np.arange(-(block.first_row % self._stride), block.row_count, self._stride)
        rows = (starts[:, None] + np.arange(CONSECUTIVE_SAMPLE_ROWS)).ravel()
        rows = device.xp.asarray(rows[(rows >= 0) & (rows < block.row_count)])
        if block.weights is not None:
            rows = rows[block.weights[rows] > 0]
        labels = device.to_host(block.role_values["label"][rows])
        for name, keys in zip(features, device.to_host(block.category_keys[:, rows]), strict=True):
            self._samples[name].append((block.first_row, keys, labels))

    def determines_label(self, feature: str) -> bool:
        """Return whether labels rarely differ within a category of `feature`. Collective call."""
        gathered = self._communicator.all_gather(self._samples.pop(feature, []))
        samples = sorted((s for samples in gathered for s in samples), key=lambda s: s[0])
        keys, labels = (np.concatenate([sample[field] for sample in samples]) for field in (1, 2))
        order = np.argsort(keys, kind="stable")[: np.count_nonzero(keys != MISSING_KEY)]
        keys, labels = keys[order], labels[order]
        is_same_category = keys[1:] == keys[:-1]
        if len(keys) - is_same_category.sum() < MIN_LEAKAGE_CATEGORIES:
            return False
        fractions = np.unique(labels, return_counts=True)[1] / len(labels)
        expected = is_same_category.sum() * (1 - (fractions**2).sum())
        observed = (is_same_category & (labels[1:] != labels[:-1])).sum()
        return bool(
            expected >= MIN_DISCORDANT_PAIRS and observed <= MAX_DISCORDANT_RATIO * expected
        )
