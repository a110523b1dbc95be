import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tallyboost as tb
from tallyboost.data.block import Block
from tallyboost.data.keys import floats_to_keys, keys_to_floats
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.sketch.binning import BinMapper, Binner
from tallyboost.sketch.summary import MergeTree, QuantileSummary

SHAPES = {
    "normal": lambda random, n: random.standard_normal(n),
    "duplicates": lambda random, n: random.integers(0, 40, n).astype(float),
    "mostly zero": lambda random, n: random.standard_normal(n) * (random.random(n) < 0.1),
    "constant": lambda random, n: np.full(n, 3.5),
    "null": lambda random, n: np.full(n, np.nan),
    "gaps": lambda random, n: np.where(random.random(n) < 0.5, np.nan, random.random(n)),
    "infinite": lambda random, n: random.choice([-np.inf, np.inf, *range(-30, 30)], n),
    "sorted": lambda random, n: np.arange(n, dtype=float),
}
WEIGHTS = {
    "none": lambda random, n: None,
    "uniform": lambda random, n: random.random(n),
    "some zero": lambda random, n: random.integers(0, 2, n).astype(float),
    "all zero": lambda random, n: np.zeros(n),
    "extreme": lambda random, n: 10.0 ** random.uniform(-100, 100, n),
}


def compute_exact_ranks(values, weights, probes):
    weights = np.ones(len(values)) if weights is None else weights
    return np.array([weights[values <= probe].sum() for probe in probes])


@given(
    shape=st.sampled_from(list(SHAPES)),
    weighting=st.sampled_from(list(WEIGHTS)),
    sizes=st.lists(st.integers(0, 1500), min_size=1, max_size=6),
    max_bin=st.sampled_from([2, 8, 64]),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 99),
)
def test_merged_ranks_stay_within_the_stated_bound(
    device, shape, weighting, sizes, max_bin, dtype, seed
):
    random = np.random.default_rng(seed)
    values = SHAPES[shape](random, sum(sizes)).astype(dtype)
    weights = WEIGHTS[weighting](random, sum(sizes))
    sketch = None
    for rows in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        part = tb.sketch.summarize(
            device.xp.asarray(values[rows]),
            None if weights is None else weights[rows],
            max_bin=max_bin,
        )
        sketch = part if sketch is None else sketch.merge(part)
    probes = np.append(values[~np.isnan(values)][::7], [-np.inf, np.inf])
    (total,) = compute_exact_ranks(values, weights, [np.inf])
    tolerance = 1e-9 * (len(values) if weights is None else weights.sum())
    rank_error = np.abs(sketch.rank(probes) - compute_exact_ranks(values, weights, probes)).max()
    assert rank_error <= sketch.error[0] + tolerance
    assert sketch.error[0] <= total * len(sizes) / (16 * max_bin) + tolerance
    assert sketch.total[0] == pytest.approx(total, abs=tolerance)
    (cuts,) = sketch.cuts()
    assert len(cuts) < max_bin and (cuts[1:] > cuts[:-1]).all()
    assert np.isin(cuts, values if weights is None else values[weights > 0]).all()


@pytest.mark.parametrize(("rows", "columns"), [(300_000, 3), (3000, 700)])
def test_bins_have_equal_weight(device, rows, columns):
    values = np.random.default_rng(0).lognormal(size=(rows, columns)).astype(np.float32)
    sketch = tb.sketch.summarize(device.xp.asarray(values), max_bin=20)
    for column, cuts in zip(values.T, sketch.cuts(), strict=True):
        sizes = np.bincount(np.searchsorted(cuts, column, side="right"))
        assert len(sizes) == 20 and np.abs(sizes / rows - 0.05).max() < 0.015
    median, minimum, maximum = sketch.quantile([0.5, 0, 1], column=1)
    assert (values[:, 1] <= median).mean() == pytest.approx(0.5, abs=0.01)
    assert (minimum, maximum) == (values[:, 1].min(), values[:, 1].max())


def test_each_of_few_distinct_values_has_a_bin(device):
    values = np.repeat([1, 2, 3, 2**62, 2**62 + 1], [100_000, 1, 100_000, 1, 1])
    (cuts,) = tb.sketch.summarize(device.xp.asarray(values)).cuts()
    assert cuts.tolist() == [2, 3, 2**62, 2**62 + 1]


def test_a_heavy_value_does_not_reduce_the_bin_count(device):
    random = np.random.default_rng(0)
    values = random.standard_normal(50_000) * (random.random(50_000) < 0.3)
    assert len(tb.sketch.summarize(device.xp.asarray(values), max_bin=64).cuts()[0]) >= 60


def test_query_weights_act_as_weights_of_their_rows(device):
    random = np.random.default_rng(0)
    sizes, query_weights = random.integers(0, 30, 300), random.random(300)
    values, row_weights = device.xp.asarray(random.random(sizes.sum())), random.random(sizes.sum())
    grouped = tb.sketch.summarize(
        values, row_weights, query_weights=query_weights, query_sizes=sizes
    )
    expected = tb.sketch.summarize(values, row_weights * np.repeat(query_weights, sizes))
    np.testing.assert_array_equal(grouped.cuts()[0], expected.cuts()[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1, -1, 1]}, "weights must be"),
        ({"weights": [1, np.nan, 1]}, "weights must be"),
        ({"weights": [1, 1]}, "3 numbers"),
        ({"query_weights": [1.0]}, "together"),
        ({"query_weights": [1.0], "query_sizes": [2]}, "add up"),
    ],
)
def test_invalid_weights_are_rejected(arguments, message):
    with pytest.raises(tb.TallyboostError, match=message):
        tb.sketch.summarize([1.0, 2.0, 3.0], **arguments)


@given(order=st.permutations(range(11)))
def test_merge_tree_is_independent_of_block_order(device, order):
    keys = device.xp.asarray(np.random.default_rng(0).integers(0, 10**6, (11, 2, 500)))
    roots = []
    for indices in (range(11), order):
        tree = MergeTree(device, 11)
        for index in indices:
            tree.add_subtree(0, index, QuantileSummary.from_keys(device, keys[index], None, 8))
        roots.append(tree.get_root())
    assert (roots[0].keys == roots[1].keys).all() and (roots[0].ranks == roots[1].ranks).all()


@given(cuts=st.sets(st.integers(1, 10)), weighted=st.booleans(), is_int64=st.booleans())
def test_batched_blocks_match_single_blocks(device, cuts, weighted, is_int64):
    random, block_offsets = np.random.default_rng(0), np.arange(12) * 5003 // 11
    keys = device.xp.asarray(
        random.integers(-(10**6), 10**6, (3, 5003), "i8" if is_int64 else "i4")
    )
    weights = device.xp.asarray(random.random(5003, np.float32))
    single, batched = MergeTree(device, 11), MergeTree(device, 11)
    for index, rows in enumerate(map(slice, block_offsets, block_offsets[1:])):
        block_weights = weights[rows] if weighted else None
        single.add_subtree(
            0, index, QuantileSummary.from_keys(device, keys[:, rows].copy(), block_weights, 8)
        )
    for first, last in itertools.pairwise([0, *sorted(cuts), 11]):
        offsets = block_offsets[first : last + 1].tolist()
        summary = QuantileSummary.from_blocks(
            device, keys, weights if weighted else None, offsets, 8
        )
        batched.add_blocks(first, last - first, summary)
    for part in ("keys", "ranks", "errors"):
        assert (getattr(single.get_root(), part) == getattr(batched.get_root(), part)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_keys_keep_order_and_value(device, dtype):
    random = np.random.default_rng(0)
    values = random.standard_normal(200_000) * 10.0 ** random.integers(-44, 37, 200_000)
    values = np.sort(np.append(values, [0.0, -0.0, np.inf, -np.inf, np.nan]).astype(dtype))
    keys = device.to_host(floats_to_keys(device, device.xp.array(values[None])))[0]
    np.testing.assert_array_equal(keys[1:-1] > keys[:-2], values[1:-1] > values[:-2])
    np.testing.assert_array_equal(keys_to_floats(keys), values)
    assert keys[-1] == np.iinfo(keys.dtype).max


@pytest.mark.parametrize("cut_count", [1, 30, 254, 255, 1000])
def test_binning_matches_searchsorted(device, cut_count):
    random, missing = np.random.default_rng(0), np.iinfo(np.int32).max
    cuts = np.sort(random.permutation(5000)[: 3 * cut_count].reshape(3, -1)).astype(np.int32)
    cuts[1, cut_count // 2 :] = missing
    keys = random.integers(-10, 5010, (3, 150_001)).astype(np.int32)
    keys[:, ::9] = missing
    binning = BinMapper(
        FeatureSchema(("a", "b", "c"), ("float32",) * 3, ColumnRoles()), cuts.astype(np.int64)
    )
    block = Block(0, 0, 150_001, [device.xp.asarray(keys)], (), {}, None)
    bins = device.to_host(Binner(device, binning).bin_block(block, None))
    for row in range(3):
        expected = np.searchsorted(cuts[row], keys[row], side="right") + 1
        np.testing.assert_array_equal(bins[row], np.where(keys[row] == missing, 0, expected))
        assert bins[row].max() == binning.bin_counts[row] - 1
