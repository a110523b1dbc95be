"""Feature bundling: several features with few bins share one byte, which encodes their combination.

Only combinations that occur get a code, so a byte fits 8 independent binary features, or up to 255
one-hot columns. A row then costs one histogram update for the entire bundle. Afterwards, the joint
histogram is unbundled into one histogram per feature.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tallyboost.devices.base import Device
from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    warp_kernel,
)
from tallyboost.engine.trees.node_table import BUILT_SLOT, PAIR_COUNT, NodeTable
from tallyboost.engine.trees.split_gain import sum_histogram

MAX_BUNDLE_CODES = 256
MAX_MEMBER_BINS = 32  # a feature with more bins cannot join a bundle
ROWS_PER_UNBUNDLE_OP = 64  # the rows needed to amortize one unbundling operation
MAX_BUNDLE_FRACTION = 0.7  # the maximum ratio of bundles to features
u64 = np.uint64


@kernel
def mark_combinations(span: WorkRange, codes: Array, column: Array, seen: Array) -> None:
    """Flag in `seen`, uint8 (codes * MAX_MEMBER_BINS,), each combination of `codes` and the bins in
    `column`, both uint8 (rows,). A flag is written only once, to avoid cache line contention."""
    for row in iter_thread_items(span):
        combination = u64(MAX_MEMBER_BINS) * codes[u64(row)] + column[u64(row)]
        if not seen[combination]:
            seen[combination] = 1


@kernel
def remap_bundle_codes(span: WorkRange, codes: Array, column: Array, code_map: Array) -> None:
    """Extend `codes` in place with the bins in `column`, both uint8 (rows,), through `code_map`."""
    for row in iter_thread_items(span):
        codes[u64(row)] = code_map[u64(MAX_MEMBER_BINS) * codes[u64(row)] + column[u64(row)]]


@dataclass(frozen=True)
class FeatureBundle:
    """The features that share a byte, and the meaning of its codes."""

    feature_indices: list[int]
    bins: np.ndarray  # (features, codes)
    code_maps: tuple[Array, ...] = ()  # for `remap_bundle_codes`, from the second feature on

    @cached_property
    def default_bins(self) -> np.ndarray:
        """The most frequent bin of each feature among the codes."""
        count, width = len(self.feature_indices), int(self.bins.max()) + 1
        keys = self.bins + width * np.arange(count)[:, None]
        return np.bincount(keys.ravel(), minlength=count * width).reshape(count, -1).argmax(axis=1)

    @cached_property
    def unbundle_cost(self) -> int:
        """The operations to unbundle: two for each code, and one for each non-default bin."""
        nondefault_count = int(np.count_nonzero(self.bins != self.default_bins[:, None]))
        return 2 * self.bins.shape[1] + nondefault_count


def find_feature_bundles(
    device: Device, columns: Array, bin_counts: np.ndarray, max_total_codes: int
) -> list[FeatureBundle] | None:
    """Greedily bundle the features of `columns` (features, rows), which have `bin_counts` bins.

    Returns None if the saving is small, or the bundles have over `max_total_codes` codes.
    """
    xp, row_count, bundles = device.xp, columns.shape[1], list[FeatureBundle]()
    max_bundles = MAX_BUNDLE_FRACTION * len(bin_counts)
    if row_count < ROWS_PER_UNBUNDLE_OP or (bin_counts > MAX_MEMBER_BINS).sum() > max_bundles:
        return None
    run, codes = device.run_kernel, xp.empty(row_count, np.uint8)
    seen = xp.empty(MAX_BUNDLE_CODES * MAX_MEMBER_BINS, np.uint8)

    def extend_bundle(bundle: FeatureBundle, feature: int) -> FeatureBundle | None:
        seen.fill(0)
        run(mark_combinations, row_count, codes, columns[feature], seen)
        if len(keys := np.flatnonzero(device.to_host(seen))) > MAX_BUNDLE_CODES:
            return None
        bins = np.vstack([bundle.bins[:, keys // MAX_MEMBER_BINS], keys % MAX_MEMBER_BINS])
        code_map = np.zeros(MAX_MEMBER_BINS * bundle.bins.shape[1], np.uint8)
        code_map[keys] = np.arange(len(keys))
        code_maps = *bundle.code_maps, xp.asarray(code_map)
        extended = FeatureBundle([*bundle.feature_indices, feature], bins, code_maps)
        extra_cost = extended.unbundle_cost - bundle.unbundle_cost
        return extended if extra_cost * ROWS_PER_UNBUNDLE_OP <= row_count else None

    # The sort is stable, so the columns of a one-hot variable stay adjacent.
    for feature in np.argsort(bin_counts, kind="stable").tolist():
        is_eligible = bundles and bin_counts[feature] <= MAX_MEMBER_BINS
        if is_eligible and (extended := extend_bundle(bundles[-1], feature)):
            bundles[-1] = extended
            run(remap_bundle_codes, row_count, codes, columns[feature], extended.code_maps[-1])
        else:
            bundles.append(FeatureBundle([feature], np.arange(bin_counts[feature])[None]))
            codes[...] = columns[feature]
    total_codes = sum(bundle.bins.shape[1] for bundle in bundles)
    return bundles if total_codes <= max_total_codes and len(bundles) <= max_bundles else None


def encode_bundles(device: Device, bundles: list[FeatureBundle], columns: Array) -> Array:
    """Return the uint8 codes (bundles, rows) of `bundles` for `columns` (features, rows)."""
    encoded = columns[device.xp.asarray([bundle.feature_indices[0] for bundle in bundles])]
    for codes, bundle in zip(encoded, bundles, strict=True):
        for feature, code_map in zip(bundle.feature_indices[1:], bundle.code_maps, strict=True):
            device.run_kernel(remap_bundle_codes, len(codes), codes, columns[feature], code_map)
    return encoded


class BundleIndex(NamedTuple):
    """Maps bundle codes to feature bins. Arrays are int64 unless stated."""

    joint_offsets: Array  # (layers, bundles + 1): each bundle's first bin in a joint histogram
    member_offsets: Array  # (bundles + 1,): each bundle's first row in `members`
    members: Array  # (features, 2): a feature and its default bin
    code_offsets: Array  # (bins + 1,): each feature bin's first element in `codes`
    codes: Array  # uint8: the codes that sum to each non-default bin


@warp_kernel
def unbundle_histograms(
    span: WorkRange,
    batch: Array,
    counters: Array,
    index: BundleIndex,
    joint_pool: Array,
    pool: Array,
    offsets: Array,
) -> None:
    """Expand the built histograms of `batch` from `joint_pool` to `pool`, both int64 (slots, size).

    `offsets` (layers, features + 1) has each feature's first bin. A default bin is the total minus
    the feature's other bins. An item is one bundle of one pair.
    """
    joint_offsets, member_offsets, members, code_offsets, codes = index
    for item in iter_warp_items(span):
        pair, bundle = item // (len(member_offsets) - 1), item % (len(member_offsets) - 1)
        for layer in range(len(offsets) * (pair < counters[0, PAIR_COUNT])):
            slot, starts = batch[pair, BUILT_SLOT], joint_offsets[layer]
            joint = joint_pool[slot, 2 * starts[bundle] : 2 * starts[bundle + 1]]
            target = pool[slot, 2 * offsets[layer, 0] :]
            start, stop = member_offsets[bundle], member_offsets[bundle + 1]
            if stop - start == 1:
                first = 2 * offsets[0, members[start, 0]]
                for element in range(get_lane_id(), len(joint), WARP_SIZE):
                    target[u64(first + element)] = joint[u64(element)]
                continue
            total = sum_histogram(joint)
            for member in range(start + get_lane_id(), stop, WARP_SIZE):
                feature, remainder = members[u64(member), 0], total
                for row_bin in range(offsets[0, u64(feature)], offsets[0, u64(feature + 1)]):
                    gradient, hessian = 0, 0
                    for entry in range(code_offsets[u64(row_bin)], code_offsets[u64(row_bin + 1)]):
                        gradient += joint[u64(2) * codes[u64(entry)]]
                        hessian += joint[u64(2) * codes[u64(entry)] + u64(1)]
                    target[u64(2 * row_bin)], target[u64(2 * row_bin + 1)] = gradient, hessian
                    remainder = remainder[0] - gradient, remainder[1] - hessian
                default = 2 * (offsets[0, u64(feature)] + members[u64(member), 1])
                target[u64(default)], target[u64(default + 1)] = remainder


class BundleHistogramPool:
    """The joint histograms of `bundles`, which replace the evaluator's pool during accumulation.

    `bin_counts` has the bins of each feature.
    """

    def __init__(
        self,
        device: Device,
        bundles: list[FeatureBundle],
        bin_counts: np.ndarray,
        table: NodeTable,
        layer_count: int,
    ) -> None:
        xp, self._device, self._table = device.xp, device, table
        offsets = np.cumsum([0, *(bundle.bins.shape[1] for bundle in bundles)])
        self.offsets = xp.asarray(np.add.outer(offsets[-1] * np.arange(layer_count), offsets))
        self.pool = xp.zeros((len(table.free_slots), 2 * layer_count * int(offsets[-1])), np.int64)
        first_bins, members, entries = np.cumsum([0, *bin_counts]), [], []
        for bundle in bundles:
            members.append(np.stack([bundle.feature_indices, bundle.default_bins], axis=1))
            rows, codes = np.nonzero(bundle.bins != bundle.default_bins[:, None])
            bins = first_bins[bundle.feature_indices][rows] + bundle.bins[rows, codes]
            entries.append([bins, codes])
        bins, codes = np.concatenate(entries, axis=1)
        order, member_offsets = np.argsort(bins), np.cumsum([0, *map(len, members)])
        code_offsets = np.searchsorted(bins[order], np.arange(first_bins[-1] + 1))
        codes = codes[order].astype(np.uint8)
        arrays = member_offsets, np.concatenate(members), code_offsets, codes
        self._index = BundleIndex(self.offsets, *map(xp.asarray, arrays))
        self._cost = 2 * (len(codes) + offsets[-1]) // len(bundles)

    def unbundle_histograms(self, pair_count: int, pool: Array, offsets: Array) -> None:
        """Expand the built histograms of up to `pair_count` pairs into `pool`, at `offsets`."""
        args = self._table.batch, self._table.counters, self._index, self.pool, pool, offsets
        item_count = pair_count * (self.offsets.shape[1] - 1)
        self._device.run_kernel(unbundle_histograms, item_count, *args, cost=self._cost)
