"""The first pass over the training data, which determines a linear model's encoded features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tallyboost.data.block import Block
from tallyboost.data.categories import MAX_CATEGORY_NAMES, Category
from tallyboost.data.keys import get_missing_key
from tallyboost.data.schema import FeatureSchema
from tallyboost.data.sparse_rows import SparseRows
from tallyboost.data.values import MISSING_KEY
from tallyboost.devices.math import float_to_bits
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Function,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    prefetch,
    warp_kernel,
    warp_reduce_max,
    warp_reduce_sum,
)
from tallyboost.engine.dataset.aggregator import sum_by_key
from tallyboost.engine.dataset.category_statistics import look_up_names
from tallyboost.engine.dataset.loader import ShardLoader
from tallyboost.engine.linear.label_leakage import LabelLeakageDetector
from tallyboost.model.linear import CategoryVocabulary, LinearFeatures, truncate_keys
from tallyboost.predictor.linear_rows import (
    MAX_RAW_VALUE,
    MAX_SCALED_VALUE,
    bind_value_decoder,
    decode_value32,
    get_dtype_codes,
)

MOMENT_CHUNK_ROWS = 8192
PREFETCH_ENTRIES = 48
ROUNDING_TOLERANCES = {"float32": 2.0**-21, "float64": 2.0**-43}  # relative to the magnitude
CONSTANT_COLUMN_SCALE = 1e300  # encodes any value as 0, so that the column's weight stays 0
STAT_COUNT, STAT_MEAN, STAT_M2, STAT_MIN, STAT_MAX = range(5)
decode_value: Function = decode_value32
u: Function = np.uint64


@warp_kernel
def compute_moments(
    span: WorkRange, keys: Array, dtype_codes: Array, chunks: Array, moments: Array
) -> None:
    """Fill float64 (5, features, chunks) `moments` from int32 or int64 (features, rows) `keys`.

    `dtype_codes` is int64 (features,), and `chunks` is int64 (chunks, 2): starts and stops. Sums
    are relative to a chunk's first value, to avoid cancellation.
    """
    for item in iter_warp_items(span):
        feature, chunk = item // moments.shape[2], item % moments.shape[2]
        column, code = keys[feature, chunks[chunk, 0] : chunks[chunk, 1]], dtype_codes[feature]
        pivot, count, total, squares = 0.0, 0.0, 0.0, 0.0
        low, high = MAX_RAW_VALUE, -MAX_RAW_VALUE
        for row in range(len(column)):
            if abs(decode_value(column[row], code)) < MAX_RAW_VALUE:
                pivot = decode_value(column[row], code)
                break
        for row in range(get_lane_id(), len(column), WARP_SIZE):
            value = decode_value(column[u(row)], code)
            if abs(value) < MAX_RAW_VALUE:
                low, high = value if value < low else low, value if value > high else high
                value -= pivot
                count, total, squares = count + 1, total + value, squares + value * value
        count, total = warp_reduce_sum(count), warp_reduce_sum(total)
        squares = warp_reduce_sum(squares)
        low, high = -warp_reduce_max(-low), warp_reduce_max(high)
        if get_lane_id() == 0:
            moments[STAT_MIN, feature, chunk], moments[STAT_MAX, feature, chunk] = low, high
            mean = total / max(count, 1.0)
            moments[STAT_COUNT, feature, chunk] = count
            moments[STAT_MEAN, feature, chunk] = pivot + mean
            moments[STAT_M2, feature, chunk] = max(squares - mean * total, 0.0)


@kernel
def count_sparse_indices(span: WorkRange, indices: Array, values: Array, sums: Array) -> None:
    """Add each nonzero entry's count and magnitude bits to int64 (accumulators, 2 * index) `sums`.

    `indices` is int32 (entries,) and `values` is float32 (entries,). A float's bits grow with its
    logarithm, so their mean is a typical magnitude that does not depend on the order of summation.
    """
    accumulator = get_accumulator_index(span) % len(sums)
    for entry in iter_thread_items(span):
        future_index = indices[u(min(entry + PREFETCH_ENTRIES, len(indices) - 1))]
        prefetch(sums, accumulator * sums.shape[1] + 2 * future_index)
        if values[u(entry)] != 0:
            atomic_add(sums, accumulator, u(2 * indices[u(entry)]), 1)
            bits = float_to_bits(abs(values[u(entry)]))
            atomic_add(sums, accumulator, u(2 * indices[u(entry)] + 1), bits)


def merge_moments(moments: np.ndarray) -> np.ndarray:
    """Merge the (5, features, chunks) `moments` along the last axis."""
    counts, means, squares, lows, highs = moments
    pivot = np.take_along_axis(means, counts.argmax(axis=1)[:, None], axis=1)
    count = counts.sum(axis=1)
    mean = pivot[:, 0] + (counts * (means - pivot)).sum(axis=1) / np.maximum(count, 1)
    squares = (squares + counts * (means - mean[:, None]) ** 2).sum(axis=1)
    return np.stack([count, mean, squares, lows.min(axis=1), highs.max(axis=1)])


def _find_constant_columns(moments: np.ndarray, dtypes: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that have one value, up to floating-point rounding."""
    count, means, squares, lows, highs = moments
    magnitudes = np.maximum(np.abs(lows), np.abs(highs))
    conditions = [dtypes == dtype for dtype in ROUNDING_TOLERANCES]
    tolerances = np.select(conditions, list(ROUNDING_TOLERANCES.values()))
    with np.errstate(over="ignore"):
        # One value, stored as float32 in some rows and as float64 in others. Only then is the
        # variance that of the two extremes.
        is_cast = (np.float32(lows) == highs) | (np.float32(highs) == lows)
    is_pair = np.isclose(squares, count * (means - lows) * (highs - means), 1e-3, 0)
    is_cast &= is_pair & (dtypes == "float64") & ((lows % 1 != 0) & (highs % 1 != 0))
    is_integer = (lows % 1 == 0) & (highs % 1 == 0)  # such as ids or times, which are exact
    return (squares == 0) | is_cast | (~is_integer & (highs - lows <= tolerances * magnitudes))


@dataclass(frozen=True)
class FeatureStatistics:
    encoded_features: LinearFeatures
    nonzero_counts: np.ndarray  # for each sparse feature, the rows that have it
    square_sums: np.ndarray  # for each sparse feature, the approximate sum of its squares
    max_abs_values: np.ndarray  # for each numeric feature, after standardization


class FeatureStatisticsCollector:
    """Scans `loader`, and hashes high-cardinality categories to `hash_bits`.

    The result includes the `previous` features, if any, and keeps their numeric scales. Rows of
    weight 0 enter the statistics only with `includes_zero_weight_rows`.
    """

    def __init__(
        self,
        loader: ShardLoader,
        hash_bits: int,
        previous: LinearFeatures | None,
        includes_zero_weight_rows: bool,
    ) -> None:
        self._device, self._communicator, self._loader = loader.device, loader.communicator, loader
        self._schema, categorical = loader.schema, loader.schema.categorical_features
        self._previous, self._includes_zero_weight_rows = previous, includes_zero_weight_rows
        self._moments: dict[int, np.ndarray] = {}  # by block index
        self._active_row_counts: dict[int, int] = {}  # of weight above 0, by a batch's first block
        vocabularies = previous.vocabularies if previous else ()
        self._previous_vocabularies = dict(zip(categorical, vocabularies, strict=False))
        self._hash_bits = dict.fromkeys(categorical, hash_bits)
        for name, vocabulary in self._previous_vocabularies.items():
            self._hash_bits[name] = vocabulary.hash_bits or hash_bits
        self._category_counts = {name: np.array([[MISSING_KEY, 0]]) for name in categorical}
        self._index_sums = self._device.xp.zeros((1, 2), np.int64)
        row_count = loader.shard.total_row_count
        self._detector = LabelLeakageDetector(loader.communicator, row_count, len(categorical))

    def scan_columns(self) -> None:
        """Accumulate the statistics of the numeric and categorical features."""
        numeric_indices = {name: index for index, name in enumerate(self._schema.numeric_features)}
        for features in self._loader.split_features(self._schema.features) or [()]:
            schema = self._schema.select_features(features, self._schema.roles)
            indices = np.array(
                [numeric_indices[name] for name in schema.numeric_features], np.int64
            )
            categorical = schema.categorical_features
            for block in self._loader.scan_features(features, with_labels=bool(categorical)):
                weights = None if self._includes_zero_weight_rows else block.weights
                active = None if weights is None else weights > 0
                if categorical:
                    self._detector.add_block(block, categorical)
                self._add_moments(schema, indices, block, active)
                for name, keys in zip(categorical, block.category_keys, strict=True):
                    self._count_categories(name, keys if active is None else keys[active])

    def add_sparse_rows(self, rows: SparseRows, weights: Array | None) -> None:
        """Accumulate the statistics of the sparse `rows`, which have `weights`."""
        device, xp, sums = self._device, self._device.xp, self._index_sums
        if (width := 2 << int(rows.indices.max(initial=0)).bit_length()) > sums.shape[1]:
            max_bytes = self._loader.store.budget.workspace_bytes // 2
            is_private = (
                not device.has_atomic_add and 8 * width * device.accumulator_count <= max_bytes
            )
            self._index_sums = xp.zeros(
                (device.accumulator_count if is_private else 1, width), np.int64
            )
            self._index_sums[0, : sums.shape[1]] = sums.sum(axis=0)
        values = rows.values
        if weights is not None and not self._includes_zero_weight_rows:  # zeros are not counted
            values = values * np.repeat(device.to_host(weights > 0), np.diff(rows.offsets))
        arguments = xp.asarray(rows.indices), xp.asarray(values), self._index_sums
        cost = int(len(self._index_sums) > 1)
        device.run_kernel(count_sparse_indices, len(rows.indices), *arguments, cost=cost)

    def compute_statistics(self) -> FeatureStatistics:
        """Merge every worker's statistics. Collective call."""
        local_row_count = sum(self._active_row_counts.values())
        gathered = self._communicator.all_gather((self._moments, local_row_count))
        blocks = sorted(item for moments, _ in gathered for item in moments.items())
        moments = merge_moments(np.stack([moments for _, moments in blocks], axis=2))
        count, centres, squares, lows, highs = moments
        scales = np.sqrt(squares / np.maximum(count, 1))
        scales[_find_constant_columns(moments, self._schema.numeric_dtypes)] = CONSTANT_COLUMN_SCALE
        has_missing = count < sum(row_count for _, row_count in gathered)
        if old := self._previous:
            is_kept = old.scales != CONSTANT_COLUMN_SCALE  # a column that was constant may now vary
            centres = np.where(is_kept | (scales == CONSTANT_COLUMN_SCALE), old.centres, centres)
            scales = np.where(is_kept, old.scales, scales)
            has_missing |= old.has_missing
        max_abs = (np.maximum(highs - centres, centres - lows) / scales).clip(1, MAX_SCALED_VALUE)
        categorical = self._schema.categorical_features
        names = self._loader.gather_category_names(categorical)
        results = list(map(self._build_vocabulary, categorical, names))
        vocabularies, category_counts = tuple(v for v, _ in results), [c for _, c in results]
        indices, counts, bit_sums = self._gather_index_sums().T
        magnitudes = (bit_sums // np.maximum(counts, 1)).astype(np.int32).view(np.float32)
        index_scales = np.maximum(magnitudes, np.float32(1))
        features = LinearFeatures(
            centres, scales, has_missing, vocabularies, indices.astype(np.int32), index_scales
        )
        nonzero_counts = np.concatenate([*category_counts, counts])
        square_sums = np.concatenate([*category_counts, counts * (magnitudes / index_scales) ** 2])
        return FeatureStatistics(features, nonzero_counts, square_sums, max_abs)

    def find_leaking_vocabularies(self, features: LinearFeatures) -> list[int]:
        """Return the indices of the vocabularies of `features` that a classifier must mask."""
        pairs = zip(self._schema.categorical_features, features.vocabularies, strict=True)
        return [
            index
            for index, (name, vocabulary) in enumerate(pairs)
            if vocabulary.row_counts is not None and self._detector.determines_label(name)
        ]

    def _add_moments(
        self, schema: FeatureSchema, feature_indices: np.ndarray, block: Block, active: Array | None
    ) -> None:
        """Only the rows in the mask `active` count, unless it is None."""
        device, xp, offsets = self._device, self._device.xp, np.array(block.offsets)
        active_count = block.row_count if active is None else int(active.sum())
        self._active_row_counts[block.index] = active_count
        chunks = [
            (start, min(start + MOMENT_CHUNK_ROWS, high))
            for low, high in pairwise(offsets)
            for start in range(low, high, MOMENT_CHUNK_ROWS)
        ]
        first_chunks = np.searchsorted([start for start, _ in chunks], offsets[1:-1])
        shape = STAT_MAX + 1, len(self._schema.numeric_features)
        block_indices = range(block.index, block.index + len(offsets) - 1)
        outputs = [self._moments.setdefault(index, np.zeros(shape)) for index in block_indices]
        for group, keys in zip(schema.key_groups, block.keys, strict=True):
            if active_count < block.row_count:
                keys = xp.where(active, keys, keys.dtype.type(get_missing_key(keys.dtype)))
            moments = xp.empty((STAT_MAX + 1, len(group), len(chunks)))
            arguments = (
                keys,
                xp.asarray(get_dtype_codes(schema, group)),
                xp.asarray(chunks),
                moments,
            )
            specialized = bind_value_decoder(compute_moments, keys)
            device.run_kernel(specialized, moments[0].size, *arguments, cost=MOMENT_CHUNK_ROWS)
            by_block = np.split(device.to_host(moments), first_chunks, 2)
            for output, block_moments in zip(outputs, by_block, strict=True):
                output[:, feature_indices[group]] = merge_moments(block_moments)

    def _count_categories(self, name: str, keys: Array) -> None:
        counts = np.stack([self._device.to_host(a) for a in np.unique(keys, return_counts=True)], 1)
        self._category_counts[name] = self._merge_counts(
            name, [self._category_counts[name], counts]
        )

    def _merge_counts(
        self, name: str, counts: Sequence[np.ndarray], is_hashed: bool = False
    ) -> np.ndarray:
        """Merge (key, count) rows. Keys are truncated once hashing is certain, to bound memory."""
        merged, hash_bits = sum_by_key(np.concatenate(counts)), self._hash_bits[name]
        if is_hashed or len(merged) > MAX_CATEGORY_NAMES + 1 + (1 << hash_bits):
            merged[:, 0] = truncate_keys(merged[:, 0], hash_bits)
        return sum_by_key(merged)

    def _build_vocabulary(
        self, feature: str, names: set[Category]
    ) -> tuple[CategoryVocabulary, np.ndarray]:
        """Return the vocabulary of `feature`, and the row count of each of its keys."""
        gathered = self._communicator.all_gather(self._category_counts[feature])
        if old := self._previous_vocabularies.get(feature):
            gathered.append(np.stack([old.keys, np.zeros_like(old.keys)], axis=1))
            names.update(old.names or ())
        is_hashed = len(names) > MAX_CATEGORY_NAMES or bool(old and old.hash_bits)
        keys, counts = self._merge_counts(feature, gathered, is_hashed).T.copy()
        row_counts: tuple[int, ...] | None = () if is_hashed else tuple(counts.tolist())
        if old and (old.row_counts is None or np.array_equal(old.keys, keys)):
            row_counts = old.row_counts
        if is_hashed:
            return CategoryVocabulary(keys, None, self._hash_bits[feature], row_counts), counts
        return CategoryVocabulary(keys, look_up_names(keys[:-1], names), 0, row_counts), counts

    def _gather_index_sums(self) -> np.ndarray:
        """Return a row for each used sparse index: the index, its count and its magnitude bits."""
        sums, self._index_sums = self._index_sums, None
        sums = (sums[0] if len(sums) == 1 else sums.sum(axis=0)).reshape(-1, 2)
        used = np.flatnonzero(sums[:, 0])
        local = self._device.to_host(np.concatenate([used[:, None], sums[used]], axis=1))
        gathered = self._communicator.all_gather(local)
        if self._previous:
            gathered.append(self._previous.indices[:, None] * np.array([1, 0, 0]))
        return sum_by_key(np.concatenate(gathered)) if len(gathered) > 1 else local
