"""Kernels that prune, merge and cut quantile summaries. A work item is a column.

`keys` is int32 or int64 (columns, entries), ascending in each column and padded with `missing`.
`ranks[column, i]`, float64, is the weight at or below `keys[column, i]`; of a repeated key, only
the last entry has the full rank. `key_types` is int64 (columns,): see `gaps.key_to_float64`.
"""

import math

from tallyboost.devices.primitives import (
    WARP_SIZE,
    Array,
    Scalar,
    WorkRange,
    get_lane_id,
    iter_thread_items,
    iter_warp_items,
    kernel,
    sync_warp,
    warp_kernel,
)
from tallyboost.sketch.gaps import MAX_GAPS, SortedColumn, estimate_scale, find_gap, list_gaps

GAP_ENTRIES = 4 * MAX_GAPS  # in addition to the evenly spaced entries of a summary
BINS_PER_GAP = 32  # so that gaps on both sides take at most a sixteenth of the bins


def gallop_search(row: Array, start: int, value: Scalar, is_strict: bool) -> int:
    """Return the first index from `start` where `row` is >= `value`, or > it if `is_strict`.

    The search is exponential, so a nearby result is cheap.
    """
    low, high, step = start, start, 1
    while high < len(row) and (row[high] < value or (is_strict and row[high] == value)):
        low = high + 1
        high += step
        step *= 2
    high = min(high, len(row))
    while low < high:
        middle = (low + high) >> 1
        if row[middle] < value or (is_strict and row[middle] == value):
            low = middle + 1
        else:
            high = middle
    return low


def get_rank_below(ranks: Array, column: int, index: int) -> float:
    """Return the weight of `column` before entry `index`. With empty `ranks`, each weighs 1."""
    return ranks[column, index - 1] if index and ranks.size else float(index)


def insert_key(keys: Array, ranks: Array, count: int, key: Scalar) -> int:
    """Insert `key` with weight 0 among the first `count` entries; return their new count."""
    index = gallop_search(keys, 0, key, False)
    if keys[index] == key:
        return count
    for highest in range(count - 1, index - 1, -WARP_SIZE):
        source = max(highest - get_lane_id(), index)
        moved_key, moved_rank = keys[source], ranks[source]
        sync_warp()
        keys[source + 1], ranks[source + 1] = moved_key, moved_rank
        sync_warp()
    keys[index], ranks[index] = key, ranks[index - 1]
    sync_warp()
    return count + 1


def keep_gap_keys(source: SortedColumn, keys: Array, ranks: Array, count: int) -> None:
    """Insert the keys next to the wide gaps of `source` into its summary of `count` entries."""
    row, _, key_type = source
    median = gallop_search(row, 0, keys[count // 2], False)
    scale = estimate_scale((keys, count, key_type))
    for side in range(2):
        outer, direction = median, 2 * side - 1
        for _ in range(MAX_GAPS):
            outer = find_gap(source, median, scale, outer, direction)
            if outer < 0:
                break
            for inward_step in range(2):
                count = insert_key(keys, ranks, count, row[outer - inward_step * direction])


@warp_kernel
def prune_summary(
    span: WorkRange,
    keys: Array,
    ranks: Array,
    missing: int,
    exact_limit: int,
    key_types: Array,
    pruned_keys: Array,
    pruned_ranks: Array,
    errors: Array,
) -> None:
    """Retain every distinct key, if at most `exact_limit`, else keys at evenly spaced ranks.

    The key after a frequent one and those next to wide gaps are retained too, so that a cut can
    separate them. `ranks` may be empty. The rank error is added to float64 (columns,) `errors`.
    """
    size = pruned_keys.shape[1] - GAP_ENTRIES
    for column in iter_warp_items(span):
        row = keys[column]
        count = gallop_search(row, 0, missing, False)
        total = get_rank_below(ranks, column, count)
        distinct, cursor = 0, 0
        while cursor < count and distinct < exact_limit:
            cursor = gallop_search(row, cursor + 1, row[cursor], True)
            if get_lane_id() == 0:
                pruned_keys[column, distinct] = row[cursor - 1]
                pruned_ranks[column, distinct] = get_rank_below(ranks, column, cursor)
            distinct += 1
        sync_warp()
        padding_start = distinct if cursor == count else size
        for slot in range(padding_start + get_lane_id(), size + GAP_ENTRIES, WARP_SIZE):
            pruned_keys[column, slot] = missing
            pruned_ranks[column, slot] = total
        if cursor == count:
            continue
        cursor, end, previous = 0, 0, -1
        first = size * get_lane_id() // WARP_SIZE
        for slot in range(max(first - 1, 0), size * (get_lane_id() + 1) // WARP_SIZE):
            target = total * slot / (size - 1)
            if ranks.size:
                cursor = gallop_search(ranks[column], cursor, target, False)
            else:
                cursor = max(int(math.ceil(target)) - 1, 0)  # noqa: RUF046 (float on a GPU)
            index = count - 1 if slot == size - 1 else min(cursor, count - 1)
            end = gallop_search(row, max(end, index + 1), row[index], True)
            rank = get_rank_below(ranks, column, end)
            # The key also represents the dropped keys above it, so add half of their weight.
            next_target = min(total * (slot + 1) / (size - 1), total)
            ends_repeat = end == previous and rank < next_target and end < count
            previous = end
            if slot >= first:
                pruned_keys[column, slot] = row[end if ends_repeat else index]
                pruned_ranks[column, slot] = max(rank, (rank + next_target) / 2)
        if get_lane_id() == 0:
            errors[column] += total / (2 * (size - 1))
        sync_warp()
        keep_gap_keys(
            (row, count, key_types[column]), pruned_keys[column], pruned_ranks[column], size
        )


@warp_kernel
def merge_summary_entries(
    span: WorkRange,
    keys: Array,
    ranks: Array,
    other_keys: Array,
    other_ranks: Array,
    is_second: bool,
    merged_keys: Array,
    merged_ranks: Array,
) -> None:
    """Write the entries of `keys` and `ranks` to their positions in the union with the other.

    If `is_second`, they follow equal `other_keys`. The outputs have the entries of both summaries.
    """
    size = keys.shape[1]
    for column in iter_warp_items(span):
        offset, lane = 0, get_lane_id()
        for slot in range(size * lane // WARP_SIZE, size * (lane + 1) // WARP_SIZE):
            key = keys[column, slot]
            offset = gallop_search(other_keys[column], offset, key, is_second)
            merged_keys[column, slot + offset] = key
            other_rank = get_rank_below(other_ranks, column, offset)
            merged_ranks[column, slot + offset] = ranks[column, slot] + other_rank


def find_last_duplicate(row: Array, count: int, index: int) -> int:
    """Return the index of the last of the first `count` entries that equals `row[index]`."""
    while index + 1 < count and row[index + 1] == row[index]:
        index += 1
    return index


def compute_capped_weight(
    row: Array, ranks: Array, count: int, cap: float
) -> tuple[float, int, int, int]:
    """Classify the first `count` keys of `row` as heavy (of weight at least `cap`) or light.

    Returns the light weight, and the counts of heavy keys, distinct keys and heavy-key boundaries.
    """
    light, heavy, distinct, boundaries, previous_rank, was_heavy = 0.0, 0, 0, 0, 0.0, False
    for index in range(count):
        if index + 1 == count or row[index + 1] != row[index]:
            weight, previous_rank = ranks[index] - previous_rank, ranks[index]
            boundaries += distinct > 0 and (was_heavy or weight >= cap)
            distinct, was_heavy = distinct + 1, weight >= cap
            if was_heavy:
                heavy += 1
            else:
                light += weight
    return light, heavy, distinct, boundaries


@kernel
def select_cuts(
    span: WorkRange,
    keys: Array,
    ranks: Array,
    missing: int,
    key_types: Array,
    masks: Array,
    gaps: Array,
    cuts: Array,
) -> None:
    """Cut at wide gaps and around heavy keys, and divide the rest into bins of equal weight.

    `cuts` is (columns, bin_count - 1). A cut is rounded down by int64 (columns,) `masks`, unless it
    would pass the preceding key. `gaps` is int64 scratch of shape (columns, 2 * MAX_GAPS).
    """
    bin_count = cuts.shape[1] + 1
    for column in iter_thread_items(span):
        row, row_ranks = keys[column], ranks[column]
        count = gallop_search(row, 0, missing, False)
        cap = get_rank_below(ranks, column, count) / bin_count
        previous_heavy = 0
        light, heavy, distinct, boundaries = compute_capped_weight(row, row_ranks, count, cap)
        for _ in range(16):
            if heavy == previous_heavy or heavy >= bin_count or distinct <= bin_count:
                break
            cap, previous_heavy = light / (bin_count - heavy), heavy
            light, heavy, distinct, boundaries = compute_capped_weight(row, row_ranks, count, cap)
        gap_count = 0
        if distinct > bin_count:
            max_gaps = min(MAX_GAPS, bin_count // BINS_PER_GAP)
            gap_count = list_gaps((row, count, key_types[column]), max_gaps, gaps[column])
            while boundaries + gap_count >= bin_count:  # only the most frequent get separate bins
                cap = 2 * max(cap, row_ranks[count - 1] * 1e-9)
                light, heavy, distinct, boundaries = compute_capped_weight(
                    row, row_ranks, count, cap
                )
        free_cuts = bin_count - 1 - boundaries - gap_count
        step = (light if heavy else get_rank_below(ranks, column, count)) / max(free_cuts + 1, 1)
        cut_count, even_count, light_rank, previous_rank = 0, 0, 0.0, 0.0
        index = find_last_duplicate(row, count, 0)
        while index + 1 < count and cut_count < bin_count - 1:
            next_index = find_last_duplicate(row, count, index + 1)
            weight, previous_rank = row_ranks[index] - previous_rank, row_ranks[index]
            light_rank += weight if weight < cap else 0.0
            is_forced = (
                distinct <= bin_count or max(weight, row_ranks[next_index] - previous_rank) >= cap
            )
            for gap in range(gap_count):
                is_forced = is_forced or gaps[column, gap] == index
            is_due = even_count < free_cuts and light_rank >= step * (even_count + 1 - 1e-9)
            if is_forced or is_due:
                rounded = row[index + 1] & masks[column]
                cuts[column, cut_count] = rounded if rounded > row[index] else row[index + 1]
                cut_count, even_count = cut_count + 1, even_count + (0 if is_forced else 1)
            index = next_index
        for slot in range(cut_count, bin_count - 1):
            cuts[column, slot] = missing
