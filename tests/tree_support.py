"""Builds tree growers on synthetic bins, and compares them with `reference`."""

from types import SimpleNamespace

import numpy as np
import reference
from support import make_local_communicator

from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.engine.dataset.row_hash import fill_row_hashes
from tallyboost.engine.store.budget import MemoryBudget
from tallyboost.engine.store.page_set import PageSet
from tallyboost.engine.store.page_store import PageStore
from tallyboost.engine.store.streaming import PageStreamer
from tallyboost.engine.trees.learner import create_grower
from tallyboost.engine.trees.memory_plan import MemoryPlan
from tallyboost.engine.trees.node_table import BIT_WIDTH
from tallyboost.engine.trees.params import TreeParams
from tallyboost.objectives.registry import OBJECTIVES
from tallyboost.objectives.rows import DatasetTotals
from tallyboost.params.definitions import Params
from tallyboost.sketch.binning import BinMapper
from tallyboost.sketch.category_encoding import CategoryEncoding

FIRST_ROW = 2**32 - 1000  # row indices cross 2**32


def make_problem(row_count, feature_count, seed=0, max_bin=255):
    """Return random bins (features, rows), bin counts, labels and weights."""
    random = np.random.default_rng(seed)
    bin_counts = random.choice([2, 3, 17, max_bin + 1, max_bin + 1], feature_count)
    bin_counts[0] = max_bin + 1
    min_bins = np.arange(feature_count) % 2  # every other feature has missing values
    bins = random.integers(min_bins[:, None], bin_counts[:, None], (feature_count, row_count))
    quantiles = bins / bin_counts[:, None]
    signal = quantiles[0] + quantiles[-1] * (quantiles[feature_count // 2] > 0.4)
    label = signal + 0.3 * random.random(row_count)
    label += 2 * (bins[0] == 0)
    weight = 0.5 + random.random(row_count)
    return bins, bin_counts, label.astype(np.float32), weight.astype(np.float32)


def make_bin_mapper(bin_counts, categorical_count):
    """The last `categorical_count` features have categorical splits."""
    names = tuple(f"f{n}" for n in range(len(bin_counts)))
    numeric_count = len(bin_counts) - categorical_count
    # With the cuts 2, 3, ..., a threshold is the last left bin plus 1.
    cuts = np.arange(2, bin_counts.max()) + np.zeros((numeric_count, 1), np.int64)
    cuts[cuts >= bin_counts[:numeric_count, None]] = np.iinfo(np.int64).max
    encodings = [
        CategoryEncoding(name, np.arange(count - 1), (), np.empty((0, count - 1), np.uint8))
        for name, count in zip(names[numeric_count:], bin_counts[numeric_count:], strict=True)
    ]
    schema = FeatureSchema(
        names, ("int64",) * len(names), ColumnRoles(), frozenset(names[numeric_count:])
    )
    return BinMapper(schema, cuts, tuple(encodings))


def make_grower(device, problem, params, page_offsets, categorical_count=0):
    """Return a grower, its training pages, and a validation page equal to the last of them."""
    bins, bin_counts, label, weight = problem
    bin_mapper = make_bin_mapper(bin_counts, categorical_count)
    communicator, xp = make_local_communicator(device), device.xp
    store, pages = PageStore(MemoryBudget(1 << 32, 1 << 32, "host_memory"), None, False), []
    row_slices = list(map(slice, page_offsets, page_offsets[1:]))
    for row_slice in [*row_slices, row_slices[-1]]:
        row_count = row_slice.stop - row_slice.start
        pages.append(
            store.create_page(
                row_count, dict.fromkeys(["state", "row_major_bins", "column_major_bins"], 1), None
            )
        )
        pages[-1].buffers |= {
            "label": xp.asarray(label[row_slice], np.float32),
            "weight": xp.asarray(weight[row_slice]),
            "margin": xp.zeros((1, row_count), np.float32),
            "row_hashes": xp.empty(row_count, np.uint32),
            "column_major_bins": xp.asarray(
                np.ascontiguousarray(bins[:, row_slice], bin_mapper.dtype)
            ),
        }
        device.run_kernel(
            fill_row_hashes,
            row_count,
            FIRST_ROW + row_slice.start,
            7,
            pages[-1].buffers["row_hashes"],
        )
    validation_page, tree_params = pages.pop(), TreeParams.from_params(params, len(bins))
    memory_plan = MemoryPlan.from_budget(
        device, communicator, store.budget, tree_params, bin_mapper, len(label), 1
    )
    page_set = PageSet(PageStreamer(device, lambda: None), pages)
    totals = DatasetTotals.from_pages(device, communicator, page_set, "rows")
    data = page_set, totals, len(label), [validation_page]
    objective = OBJECTIVES["reg:squarederror"]
    grower = create_grower(communicator, store, params, objective, bin_mapper, memory_plan, *data)
    return grower, *(
        [SimpleNamespace(**p.buffers) for p in group] for group in (pages, [validation_page])
    )


def get_left_mask(tree, node, bin_counts):
    count = bin_counts[tree.feature[node]]
    if len(tree.bitsets) and tree.bitsets[node].any():
        return np.unpackbits(tree.bitsets[node].view(np.uint8), bitorder="little")[:count].tolist()
    return [tree.missing_left[node], *(np.arange(1, count) < tree.threshold[node])]


def check_growth(
    device, problem, round_count=3, page_offsets=(), voting="off", categorical_count=0, **options
):
    """Assert that gradients, trees and margins equal the reference. Returns the last tree."""
    bins, bin_counts, label, weight = problem
    params = Params.from_kwargs(
        {"learning_rate": 0.5, "colsample_bynode": 1, "subsample": 1, **options}
    )
    grower, pages, (validation_page,) = make_grower(
        device, problem, params, [0, *page_offsets, len(label)], categorical_count
    )
    margins = np.zeros(len(label), np.float32)
    row_hashes = reference.compute_reference_row_hashes(FIRST_ROW, len(label), 7)
    categorical = range(len(bins) - categorical_count, len(bins))
    for round_number in range(1, round_count + 1):
        tree = grower.grow_trees(round_number, voting)[0]()
        quantization = device.to_host(grower.evaluator.node_table.quantization)
        float_pairs = np.stack([(margins - label) * weight, weight], axis=1)
        pairs = reference.quantize_reference_gradients(
            float_pairs, quantization[:2], row_hashes, round_number
        )
        actual = np.concatenate([device.to_host(page.gradient_pairs[0]) for page in pages])
        np.testing.assert_array_equal(actual.view(np.int32).reshape(-1, 2), pairs)
        assert 0.25 <= np.abs(pairs).max() / 2 ** quantization[BIT_WIDTH] <= 0.5
        expected, leaf_values = reference.grow_reference_tree(
            bins, bin_counts, pairs, quantization[:2], params, categorical
        )
        nodes = [
            (tree.feature[n], get_left_mask(tree, n, bin_counts), value)
            if left
            else (None, None, value)
            for n, (left, value) in enumerate(zip(tree.left, tree.value, strict=True))
        ]
        assert nodes == expected
        assert tree.cover[0] == pairs[:, 1].sum() * quantization[1]
        margins += leaf_values
        actual = np.concatenate([device.to_host(page.margin[0]) for page in pages])
        np.testing.assert_array_equal(actual, margins)
        assert (validation_page.margin == pages[-1].margin).all()
    return tree
