"""Exact weighted quantiles of many groups over all workers, by radix selection.

Each pass sums integer weights by the next digit of the sort keys, among the rows that match the
prefix selected so far for their group. No rows are transferred.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from tallyboost.collective.reductions import (
    Reducer,
    create_accumulator,
    get_weight_scale,
    quantize_weight,
    reduce_accumulator,
)
from tallyboost.devices import Device
from tallyboost.devices.math import float_to_sort_key, sort_key_to_float
from tallyboost.devices.primitives import (
    Array,
    WorkRange,
    atomic_add,
    get_accumulator_index,
    iter_thread_items,
    kernel,
)

MAX_RADIX_BITS = 8
MAX_RADIX_BUCKETS = 1 << 20  # with more groups, a pass resolves fewer bits
PageIterableFactory = Callable[[], Iterable[tuple[Array, Array, Array]]]


@kernel
def sum_digit_weights(
    span: WorkRange,
    values: Array,
    weights: Array,
    group_ids: Array,
    weight_scale: float,
    prefixes: Array,
    shift: int,
    bits: int,
    accumulator: Array,
) -> None:
    """Add each row's weight to the bucket of its group and its digit, the `bits` above `shift`.

    `values` and `weights` are float32 (rows,), `group_ids` is integer (rows,), `prefixes` is int64
    (groups,), and `accumulator` is int64 (accumulator_rows, groups << bits).
    """
    accumulator_row = get_accumulator_index(span) % len(accumulator)
    for row in iter_thread_items(span):
        group = np.int64(group_ids[row]) if group_ids.size else 0
        key = float_to_sort_key(values[row]) >> shift
        if group < len(prefixes) and key >> bits == prefixes[group]:
            bucket = (group << bits) + (key & ((1 << bits) - 1))
            atomic_add(
                accumulator, accumulator_row, bucket, quantize_weight(weights, row, weight_scale)
            )


@kernel
def select_digits(
    span: WorkRange,
    sums: Array,
    alpha: float,
    shift: int,
    bits: int,
    prefixes: Array,
    target_weights: Array,
    quantiles: Array,
) -> None:
    """Append each group's digit to `prefixes`. The last pass writes float32 (groups,) `quantiles`.

    `sums` is int64 (groups << bits,). `target_weights`, int64 (groups,), is the cumulative weight
    of the quantile within its prefix, and 0 for an empty group.
    """
    for group in iter_thread_items(span):
        first, radix = group << bits, 1 << bits
        if shift + bits == 32:
            total = 0
            for digit in range(radix):
                total += sums[first + digit]
            target_weights[group] = min(max(np.int64(math.ceil(alpha * total)), 1), total)
        selected = 0
        while selected < radix - 1 and sums[first + selected] < target_weights[group]:
            target_weights[group] -= sums[first + selected]
            selected += 1
        prefixes[group] = (prefixes[group] << bits) + selected
        if shift == 0 and target_weights[group]:
            quantiles[group] = sort_key_to_float(prefixes[group])


def compute_weighted_quantiles(
    device: Device,
    reducer: Reducer,
    iter_pages: PageIterableFactory,
    group_count: int,
    alpha: float,
    total_weight: float,
) -> Array:
    """Return each group's smallest value whose cumulative weight fraction is at least `alpha`.

    `iter_pages()` yields each page's values, weights and group ids; an empty array means weights of
    1, or group 0. Rows with an id of `group_count` or more are ignored. `total_weight` bounds the
    weight of all workers' rows, and is identical on all. A group without weight gets NaN.
    """
    xp, weight_scale = device.xp, get_weight_scale(total_weight)
    prefixes, target_weights = xp.zeros(group_count, np.int64), xp.zeros(group_count, np.int64)
    quantiles = xp.full(group_count, np.nan, np.float32)
    max_bits = min(
        max((MAX_RADIX_BUCKETS // max(group_count, 1)).bit_length() - 1, 1), MAX_RADIX_BITS
    )
    for remaining_bits in range(32 if group_count else 0, 0, -max_bits):
        bits = min(max_bits, remaining_bits)
        digit, accumulator = (
            (remaining_bits - bits, bits),
            create_accumulator(device, group_count << bits),
        )
        for page in iter_pages():
            arguments = *page, weight_scale, prefixes, *digit, accumulator
            device.run_kernel(sum_digit_weights, len(page[0]), *arguments, cost=2)
        sums = reduce_accumulator(reducer, accumulator)
        operands = sums, float(alpha), *digit, prefixes, target_weights, quantiles
        device.run_kernel(select_digits, group_count, *operands, cost=1 << bits)
    return quantiles
