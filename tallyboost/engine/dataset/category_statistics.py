"""Builds each categorical feature's encoding, independently of which worker read which block.

Trees split on sets of categories if there are up to 255. If there are over 16, they also split on
each category's mean label and row count. A training row's mean excludes the row's fold, so that it
cannot leak the row's label.

An unseen category is scored as an average one: it gets the global mean or, among up to 255
categories, the bins of the most typical. A feature that explains much of the label, such as a
session id, would leave no residual for the other features, so it is masked in some training rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.categories import MAX_CATEGORY_NAMES, Category, hash_categories
from tallyboost.data.labels import LabelStatistics, encode_labels
from tallyboost.devices import Device
from tallyboost.devices.primitives import Array
from tallyboost.engine.dataset.aggregator import GroupByAggregator
from tallyboost.engine.dataset.loader import ShardLoader
from tallyboost.engine.dataset.row_hash import assign_folds
from tallyboost.model.base import FittedModel
from tallyboost.sketch.category_encoding import FOLD_COUNT, NULL_KEY, CategoryEncoding

MAX_TARGET_COUNT = 8  # the most frequent classes of a multiclass label get a statistic each
PRIOR_ROW_COUNT = 3.0  # pseudo-rows with the global mean, added to every category
MIN_CATEGORIES_FOR_STATISTICS = 17
STATISTIC_BIN_COUNT = 255
ENTRIES_PER_CHUNK = 1 << 14
COUNT_INDEX, WEIGHT_INDEX, TARGET_INDEX = 0, 1, 2  # among the sums
CODE_COUNT, ZERO_CODE = 1 << 16, 1 << 15  # see `_encode_floats`
MOMENT_SCALE = 2.0**58  # sums over categories are integers, so that their order cannot matter
MIN_EXPLAINED_TO_MASK = 0.25  # of the label's variance; below it, masking only costs accuracy
# With this many rows whose category no other fold has, trees learn an unseen category's score.
MIN_UNSEEN_FRACTION, MIN_UNSEEN_ROWS = 0.01, 100
MAX_MASK_FRACTION = 0.2  # for a feature that explains all of the variance
# If every category's mean has a larger squared distance from the global mean than this fraction of
# the label's variance, no category can represent an unseen one, and so rows are masked.
MAX_AVERAGE_DISTANCE, LOW_CARDINALITY_MASK_FRACTION = 0.1, 0.1


class CategoryStatistics(NamedTuple):
    """The statistics of a chunk of categories. On a fold axis, index 0 excludes no fold."""

    keys: np.ndarray  # (categories,)
    fold_row_counts: np.ndarray  # (FOLD_COUNT, categories)
    codes: np.ndarray  # (statistics, 1 + FOLD_COUNT, categories), from `_encode_floats`
    sums: np.ndarray  # (sums, categories), of the first MAX_CATEGORY_NAMES categories
    moments: np.ndarray  # the out-of-fold mean's covariance with the label, and its variance


@dataclass(frozen=True)
class TargetQuantizer:
    """Converts a block's labels and weights to integers whose sums cannot overflow."""

    classes: Sequence[Category] | None
    label_shift: float | None
    top_classes: list[int]  # empty unless there are over two classes
    weight_scale: float
    label_scale: float

    @staticmethod
    def from_labels(labels: LabelStatistics, model: FittedModel, row_count: int) -> TargetQuantizer:
        """Choose the scales for `row_count` rows of `labels`, as `model` encodes them."""
        classes, shift = model.classes, model.objective.label_shift
        low, high = labels.minimum[0], labels.maximum[0]
        if shift is not None:
            low, high = (bound - shift for bound in labels.residual_range)
        top_classes, max_label = [], 1.0 if classes else max(-low, high)
        if classes and len(classes) > 2 and labels.class_counts:
            sort_keys = [-labels.class_counts.get(name, (0,))[0] for name in classes]
            top_classes = sorted(np.argsort(sort_keys, kind="stable")[:MAX_TARGET_COUNT].tolist())
        weight_scale = 2.0 ** (62 - row_count.bit_length() - math.frexp(labels.max_weight)[1])
        label_scale = 2.0 ** -math.frexp(max_label)[1]
        return TargetQuantizer(classes, shift, top_classes, weight_scale, label_scale)

    @property
    def sum_count(self) -> int:
        return TARGET_INDEX + max(len(self.top_classes), 1)

    def quantize_block(self, device: Device, block: Block) -> tuple[Array, int]:
        """Return the entries of `block`, and the weighted sum of its squared targets.

        The entries are int64 (rows, 1 + sum_count), and column 0 is reserved for a key.
        """
        xp, weights = device.xp, block.weights
        labels = encode_labels(device, block.role_values, self.classes, self.label_shift)
        labels = labels.astype(np.float64)
        if weights is not None:
            labels = np.where(weights > 0, labels, 0)
        weights = self.weight_scale * (1.0 if weights is None else weights.astype(np.float64))
        entries, square_sum = xp.ones((block.row_count, 1 + self.sum_count), np.int64), 0
        entries[:, 1 + WEIGHT_INDEX] = np.rint(weights)
        targets = [labels == class_index for class_index in self.top_classes] or [labels]
        for column, target in enumerate(targets, 1 + TARGET_INDEX):
            scaled = target * self.label_scale
            entries[:, column] = np.rint(scaled * weights)
            square_sum += int(np.rint(scaled * scaled * weights).astype(np.int64).sum())
        return entries, square_sum


def build_category_encodings(
    loader: ShardLoader, quantizer: TargetQuantizer, seed: int
) -> tuple[CategoryEncoding, ...]:
    """Scan `loader` and encode its categorical features. Collective call.

    `quantizer` provides the targets, and `seed` assigns the rows to folds.
    """
    device, communicator, store = loader.device, loader.communicator, loader.store
    encodings, sum_count = [], quantizer.sum_count
    for features in loader.split_features(loader.schema.categorical_features):
        max_bytes = store.budget.host_workspace_bytes // len(features)
        aggregators = [GroupByAggregator(device, store, sum_count, max_bytes) for _ in features]
        totals, square_sum = np.zeros(sum_count, np.int64), 0
        for block in loader.scan_features(features, with_labels=True):
            entries, block_square_sum = quantizer.quantize_block(device, block)
            square_sum += block_square_sum
            active = slice(None) if block.weights is None else np.flatnonzero(block.weights)
            entries, folds = entries[active], assign_folds(device, block, seed)[active] % FOLD_COUNT
            totals += device.to_host(entries[:, 1:].sum(axis=0))
            for aggregator, keys in zip(aggregators, block.category_keys, strict=True):
                entries[:, 0] = keys[active] & -FOLD_COUNT | folds  # a key's low bits are unused
                aggregator.add_entries(entries)
        totals, square_sum = (
            communicator.allreduce_object(s, np.add) for s in (totals, square_sum)
        )
        weight = max(totals[WEIGHT_INDEX], 1)
        variance = float(square_sum / weight - ((totals[TARGET_INDEX:] / weight) ** 2).sum())
        feature_names = loader.gather_category_names(features)
        for feature, names, aggregator in zip(features, feature_names, aggregators, strict=True):
            chunks: list[CategoryStatistics] = []
            for partition in aggregator.reduce_partitions(communicator):
                local = [_compute_statistics(chunk, totals) for chunk in _split_entries(partition)]
                chunks += itertools.chain(*communicator.all_gather(local))
            encodings.append(_build_encoding(feature, names, chunks, totals[COUNT_INDEX], variance))
    return tuple(encodings)


def look_up_names(keys: np.ndarray, names: set[Category]) -> tuple[Category, ...]:
    """Return the member of `names` whose hash is each of `keys`."""
    names_by_key = dict(zip(hash_categories(list(names)).tolist(), names, strict=True))
    return tuple(names_by_key[key] for key in keys.tolist())


def _build_encoding(
    feature: str,
    names: set[Category],
    chunks: list[CategoryStatistics],
    row_count: int,
    label_variance: float,
) -> CategoryEncoding:
    keys = np.concatenate([chunk.keys for chunk in chunks])
    categories: tuple[Category | None, ...] | None = None
    if len(keys) <= MAX_CATEGORY_NAMES:
        categories = look_up_names(keys[keys != NULL_KEY], names) + (None,) * (NULL_KEY in keys)
    bins, mask_fraction = np.empty((0, 1 + FOLD_COUNT, len(keys)), np.uint8), 0.0
    unseen_bins = [0] * (categories is not None)
    if len(keys) >= MIN_CATEGORIES_FOR_STATISTICS:
        bins, unseen_target_bins = _bin_statistics(chunks)
        unseen_bins += unseen_target_bins
        moments = np.sum([chunk.moments for chunk in chunks], axis=0)
        mask_fraction = _choose_mask_fraction(moments, label_variance)
    if categories is not None and not mask_fraction:
        index, distance = _find_average_category(np.concatenate([c.sums for c in chunks], axis=1))
        is_learnable = row_count * LOW_CARDINALITY_MASK_FRACTION >= MIN_UNSEEN_ROWS
        if is_learnable and distance > MAX_AVERAGE_DISTANCE * label_variance > 0:
            mask_fraction = LOW_CARDINALITY_MASK_FRACTION
        else:
            unseen_bins = [1 + index, *bins[:, 0, index].tolist()]
    target_bins, out_of_fold_bins = bins[:, 0].copy(), bins[:, 1:].copy()
    return CategoryEncoding(
        feature, keys, categories, target_bins, out_of_fold_bins, tuple(unseen_bins), mask_fraction
    )


def _bin_statistics(chunks: list[CategoryStatistics]) -> tuple[np.ndarray, list[int]]:
    """Return uint8 (statistics, 1 + FOLD_COUNT, categories) bins, and an unseen category's bins."""
    statistic_count, category_count = len(chunks[0].codes), sum(len(c.keys) for c in chunks)
    bins = np.empty((statistic_count, 1 + FOLD_COUNT, category_count), np.uint8)
    unseen_bins = [0] * statistic_count
    for statistic, output in enumerate(bins):
        counts = np.zeros(CODE_COUNT)
        for chunk in chunks:
            codes = chunk.codes[statistic, 1:]
            counts += np.bincount(codes.ravel(), chunk.fold_row_counts.ravel(), CODE_COUNT)
        is_learnable = counts[0] >= max(MIN_UNSEEN_FRACTION * counts.sum(), MIN_UNSEEN_ROWS)
        code_bins = _compute_code_bins(counts)
        if statistic < statistic_count - 1 and not is_learnable:  # the last is the row count
            code_bins[0] = unseen_bins[statistic] = int(code_bins[ZERO_CODE])
        np.concatenate([code_bins[chunk.codes[statistic]] for chunk in chunks], axis=1, out=output)
    return bins, unseen_bins


def _choose_mask_fraction(moments: np.ndarray, label_variance: float) -> float:
    covariance, variance = (moments / MOMENT_SCALE).tolist()
    explained = max(covariance, 0) ** 2 / max(variance * label_variance, 1e-300)
    return MAX_MASK_FRACTION * min(explained, 1) if explained >= MIN_EXPLAINED_TO_MASK else 0.0


def _find_average_category(sums: np.ndarray) -> tuple[int, float]:
    """Return the index of the mean most likely near the global mean, and its squared distance."""
    weights = np.maximum(sums[WEIGHT_INDEX], 1).astype(np.float64)
    means = sums[TARGET_INDEX:].sum(axis=1, keepdims=True) / weights.sum()
    distances = ((sums[TARGET_INDEX:] / weights - means) ** 2).sum(axis=0)
    variance = (distances * weights).sum() / weights.sum()
    index = int(np.lexsort((-weights, distances + variance / sums[COUNT_INDEX]))[0])
    return index, float(distances[index])


def _split_entries(entries: np.ndarray) -> list[np.ndarray]:
    """Split between categories into chunks, since statistics take 20 times the entries' memory."""
    first_keys = entries[ENTRIES_PER_CHUNK::ENTRIES_PER_CHUNK, 0] & -FOLD_COUNT
    return np.split(entries, np.searchsorted(entries[:, 0], first_keys))


def _compute_statistics(entries: np.ndarray, totals: np.ndarray) -> CategoryStatistics:
    keys, inverse = np.unique(entries[:, 0] & -FOLD_COUNT, return_inverse=True)
    in_fold = np.zeros((len(totals), 1 + FOLD_COUNT, len(keys)), np.int64)  # fold 0 is empty
    in_fold[:, 1 + (entries[:, 0] & FOLD_COUNT - 1), inverse] = entries[:, 1:].T
    out_of_fold = in_fold.sum(axis=1, keepdims=True) - in_fold
    total_weight = max(totals[WEIGHT_INDEX], 1)
    global_means = totals[TARGET_INDEX:, None, None] / total_weight
    residuals = out_of_fold[TARGET_INDEX:] - global_means * out_of_fold[WEIGHT_INDEX]
    prior_weight = PRIOR_ROW_COUNT * total_weight / totals[COUNT_INDEX]
    means = residuals / (out_of_fold[WEIGHT_INDEX] + prior_weight)
    products = (
        means * (in_fold[TARGET_INDEX:] - global_means * in_fold[WEIGHT_INDEX]),
        means**2 * in_fold[WEIGHT_INDEX],
    )
    moments = [np.rint(p * (MOMENT_SCALE / total_weight)).astype(np.int64).sum() for p in products]
    # A training row counts only the other rows of its category, as a new row does.
    counts = out_of_fold[COUNT_INDEX, 0] - (np.arange(1 + FOLD_COUNT) > 0)[:, None]
    mean_codes = _encode_floats(means) * (out_of_fold[COUNT_INDEX] > 0)
    codes = np.concatenate([mean_codes, [_encode_floats(counts) * (counts > 0)]])
    fold_row_counts = np.minimum(in_fold[COUNT_INDEX, 1:], 2**24).astype(np.float32)
    sums = out_of_fold[:, 0, :MAX_CATEGORY_NAMES].copy()
    return CategoryStatistics(keys, fold_row_counts, codes, sums, np.array(moments))


def _compute_code_bins(row_counts: np.ndarray) -> np.ndarray:
    """Return each code's bin from 1, by quantiles of `row_counts`. Code 0 and bin 0 are missing.

    A code without training rows, such as that of a mean over all folds, gets the bin of the nearest
    code that has some.
    """
    bins, observed = np.ones(len(row_counts), np.uint8), np.flatnonzero(row_counts[1:]) + 1
    if len(observed):
        rows_below = np.cumsum(row_counts[observed]) - row_counts[observed]
        quantiles = rows_below * STATISTIC_BIN_COUNT // row_counts[observed].sum()
        values = _decode_floats(observed)
        midpoints = _encode_floats((values[:-1] + values[1:]) / 2)
        midpoints = midpoints.clip(observed[:-1], observed[1:] - 1)
        widths = np.diff(midpoints, prepend=-1, append=len(row_counts) - 1)
        bins = np.repeat(np.unique(quantiles, return_inverse=True)[1] + 1, widths).astype(np.uint8)
    bins[0] = 0
    return bins


def _encode_floats(values: np.ndarray) -> np.ndarray:
    """Return the top 16 bits of float32 `values` as positive, order-preserving uint16 codes."""
    bits = values.astype(np.float32).view(np.int32) >> 16
    return (np.where(bits < 0, -(bits & 0x7FFF), bits) + ZERO_CODE).astype(np.uint16)


def _decode_floats(codes: np.ndarray) -> np.ndarray:
    """Return the float64 values that `_encode_floats` maps to `codes`."""
    magnitudes = (np.abs(codes - ZERO_CODE).astype(np.int32) << 16).view(np.float32)
    return np.copysign(magnitudes.astype(np.float64), codes - ZERO_CODE)
