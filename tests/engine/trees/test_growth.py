"""The growth loop and its kernels against NumPy, from the same integer gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tree_support import check_growth, make_grower, make_problem

from tallyboost.collective import bit_packing
from tallyboost.devices import open_device
from tallyboost.engine.trees import capacity, gradient_quantizer, voting
from tallyboost.engine.trees.feature_bundling import find_feature_bundles
from tallyboost.engine.trees.node_table import BIT_WIDTH
from tallyboost.params.definitions import Params


@pytest.mark.parametrize("bits", gradient_quantizer.QUANTIZATION_WIDTHS)
@pytest.mark.parametrize(("row_count", "feature_count"), [(250_000, 3), (60_000, 13), (20_000, 70)])
def test_trees_match_the_reference_at_every_width(
    device, monkeypatch, bits, row_count, feature_count
):
    monkeypatch.setattr(gradient_quantizer, "QUANTIZATION_WIDTHS", (bits,) * 3)
    assert check_growth(device, make_problem(row_count, feature_count), max_depth=4).depth == 4


@pytest.mark.parametrize("feature_count", [1, 7, 32, 450])
def test_trees_match_the_reference_for_any_feature_count(device, feature_count):
    check_growth(device, make_problem(6000, feature_count), max_depth=3)


@pytest.mark.parametrize("bits", gradient_quantizer.QUANTIZATION_WIDTHS)
def test_histograms_do_not_overflow_with_all_rows_in_one_bin(device, monkeypatch, bits):
    monkeypatch.setattr(gradient_quantizer, "QUANTIZATION_WIDTHS", (bits,) * 3)
    bins, bin_counts, label, weight = make_problem(300_000, 20)
    bins[1:], label[:], weight[:] = 1, 0.999 - bins[0] / 1e4, 0.999
    if device.device_type == "cuda":
        device.sm_count = 1  # so that one block has more rows than int32 can sum at 16 bits
    check_growth(
        device, (bins, bin_counts, label, weight), round_count=1, max_depth=2, reg_lambda=0
    )


@settings(max_examples=25)
@given(
    row_count=st.sampled_from([1, 2, 50, 3000]),
    seed=st.integers(0, 99),
    max_depth=st.integers(1, 7),
    reg_lambda=st.sampled_from([0, 1, 30]),
    reg_alpha=st.sampled_from([0, 2]),
    gamma=st.sampled_from([0, 0.2]),
    min_child_weight=st.sampled_from([0, 1, 40]),
    voting=st.sampled_from(["off", "exact"]),
)
def test_regularization_params_match_the_reference(device, row_count, seed, **options):
    check_growth(device, make_problem(row_count, 5, seed), **options)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 99),
    max_depth=st.sampled_from([0, 3, 6]),
    max_leaves=st.sampled_from([2, 3, 7, 40]),
    grow_policy=st.sampled_from(["lossguide", "depthwise"]),
    categorical_count=st.sampled_from([0, 3]),
    constraints=st.sampled_from(
        [
            {},
            {"min_child_samples": 60, "max_delta_step": 0.4},
            {"min_child_samples": 9, "monotone_constraints": (1, -1, 1, 0, 0, 0), "reg_alpha": 1},
        ]
    ),
    interaction_constraints=st.sampled_from([(), ((0, 5), (0, 1, 3))]),
    min_level_weight=st.sampled_from([0, 0.04]),
    voting=st.sampled_from(["off", "exact"]),
)
def test_max_leaves_categoricals_and_constraints_match_the_reference(
    device, seed, constraints, **options
):
    check_growth(device, make_problem(4000, 6, seed), round_count=2, **constraints, **options)


@pytest.mark.parametrize(("pair_count", "nodes_per_leaf"), [(2, 16), (1024, 5)])
def test_best_first_growth_is_independent_of_capacity(
    device, monkeypatch, pair_count, nodes_per_leaf
):
    monkeypatch.setattr(capacity, "MAX_BATCH_PAIRS", pair_count)
    monkeypatch.setattr(capacity, "NODES_PER_LEAF", nodes_per_leaf)
    options = {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 150}
    assert len(check_growth(device, make_problem(20_000, 5), round_count=2, **options).left) == 299


def test_voting_finds_the_best_split_among_remaining_candidates(device, monkeypatch):
    def select_feature_one(self, values, count):
        return device.xp.ones((len(values), 1), int)

    monkeypatch.setattr(voting.VotingEvaluator, "_select_top_k", select_feature_one)
    check_growth(device, make_problem(30_000, 40), voting="exact", max_depth=6)


@pytest.mark.parametrize(
    "options", [{}, {"min_child_samples": 50, "categorical_count": 4}, {"voting": "exact"}]
)
def test_bundled_features_match_the_reference(device, options):
    problem = make_problem(40_000, 40, max_bin=5)
    assert (
        len(find_feature_bundles(device, device.xp.asarray(problem[0]), problem[1], 1 << 20)) < 20
    )
    check_growth(device, problem, max_depth=5, **options)


def test_a_bundle_encodes_hundreds_of_one_hot_columns(device):
    bins, bin_counts, label, weight = make_problem(40_000, 2)
    categories = np.random.default_rng(0).integers(0, 300, 40_000)
    flags = (1 + (categories == np.arange(300)[:, None])).astype(np.uint8)
    flags[7, :50] = 0  # missing
    bins, bin_counts = np.concatenate([bins, flags]), np.append(bin_counts, [3] * 300)
    assert len(find_feature_bundles(device, device.xp.asarray(bins), bin_counts, 1 << 20)) == 4
    label[categories % 60 == 7] += 9
    check_growth(device, (bins, bin_counts, label, weight), max_depth=5)


@pytest.mark.gpu
@pytest.mark.parametrize(("row_count", "feature_count"), [(3000, 20), (300_000, 9), (50_000, 5)])
def test_multiple_histogram_passes_grow_the_same_tree(monkeypatch, row_count, feature_count):
    monkeypatch.setattr("tallyboost.engine.trees.histogram.cuda.ROWS_PER_PASS", row_count // 3)
    monkeypatch.setattr("tallyboost.engine.trees.histogram.cuda.MIN_LARGE_PAGE_ROWS", 0)
    with open_device("cuda") as device:
        check_growth(device, make_problem(row_count, feature_count), max_depth=6)


def test_uint16_bins_match_the_reference(device):
    check_growth(device, make_problem(30_000, 5, max_bin=1000), max_depth=5)


def test_several_pages_grow_the_same_tree(device):
    check_growth(device, make_problem(20_000, 9), page_offsets=[0, 11, 9000], max_depth=6)


@pytest.mark.parametrize("pair_count", [1, 4])
def test_small_batches_grow_the_same_tree(device, monkeypatch, pair_count):
    monkeypatch.setattr(capacity, "MAX_BATCH_PAIRS", pair_count)
    check_growth(device, make_problem(5000, 4), max_depth=8, reg_lambda=0)


def test_node_indices_can_exceed_uint16(device):
    problem = make_problem(70_000, 4)
    params = Params.from_kwargs(
        {"max_depth": 24, "reg_lambda": 0, "min_child_weight": 0, "learning_rate": 1}
    )
    grower, pages, (validation_page,) = make_grower(device, problem, params, [0, 70_000])
    assert len(grower.grow_trees(1, "off")[0]().left) > 65_536
    assert (validation_page.margin == pages[0].margin).all()
    assert np.median(np.abs(device.to_host(validation_page.margin) - problem[2])) < 1e-3


@pytest.mark.parametrize(
    ("small_scale", "small_fraction", "bits"),
    [(1, 0, 16), (1e-4, 0.9, 22), (1e-7, 0.9, 30), (1e-8, 0.1, 30)],
)
def test_bit_width_depends_on_the_dynamic_range_of_gradients(
    device, small_scale, small_fraction, bits
):
    bins, bin_counts, _, weight = make_problem(50_000, 2)
    random = np.random.default_rng(0)
    label = random.uniform(0.5, 1, 50_000) * np.where(
        random.random(50_000) < small_fraction, small_scale, 1
    )
    grower, *_ = make_grower(device, (bins, bin_counts, label, weight), Params(), [0, 50_000])
    grower.grow_trees(1, "off")[0]()
    assert grower.evaluator.node_table.quantization[BIT_WIDTH] == bits


@given(bits=st.lists(st.integers(0, 64), max_size=9), extra=st.integers(0, 63))
def test_bit_packing_is_lossless_and_uses_minimal_widths(device, bits, extra):
    random = np.random.default_rng(0)
    blocks = [random.integers(-(2**b) // 2 * (b > 0), max(2**b // 2, 1), 64) for b in bits] * 300
    values = np.concatenate([*blocks, np.arange(extra)])
    widths, words = bit_packing.pack_columns(
        device, device.xp.asarray(values[None]), 0, len(values)
    )
    assert widths[: len(blocks)].tolist() == bits * 300 and len(words) == widths.sum(dtype=int) + 2
    target = device.xp.ones(len(values), np.int64)
    bit_packing.unpack_columns(device, (widths, words), target[None], 0, len(values), add=True)
    np.testing.assert_array_equal(device.to_host(target), values + 1)
    bit_packing.unpack_columns(device, (widths, words), target[None], 0, len(values), add=False)
    np.testing.assert_array_equal(device.to_host(target), values)
