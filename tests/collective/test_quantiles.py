import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from objective_support import LARGE_ROW_COUNT, SingleWorkerReducer, run_on_worker_threads

from tallyboost.collective.quantiles import compute_weighted_quantiles

NO_WEIGHTS = np.empty(0, np.float32)


def compute_quantiles(device, pages, group_count, alpha, total, reducer=None):
    device_pages = [tuple(map(device.xp.asarray, page)) for page in pages]
    quantiles = compute_weighted_quantiles(
        device,
        reducer or SingleWorkerReducer(),
        lambda: iter(device_pages),
        group_count,
        alpha,
        total,
    )
    return device.to_host(quantiles)


def compute_quantiles_by_sorting(values, weights, group_ids, group_count, alpha):
    order = np.lexsort((values, group_ids))
    totals = np.bincount(group_ids, weights, group_count)
    targets = np.cumsum(totals) - totals + alpha * totals
    indices = np.searchsorted(np.cumsum(weights[order], dtype=float), targets)
    return np.where(totals > 0, values[order][indices.clip(max=len(values) - 1)], np.nan)


def make_arrays(row_count, group_count, dtype):
    random = np.random.default_rng(0)
    values = random.standard_normal(row_count) * 10.0 ** random.integers(-30, 30, row_count)
    values[::3] = random.integers(-2, 3, len(values[::3]))
    weights = random.integers(0, 5, row_count) / 8
    return (
        values.astype(np.float32),
        weights.astype(np.float32),
        random.integers(0, group_count, row_count, dtype),
    )


@pytest.mark.parametrize(("group_count", "dtype"), [(200, np.uint8), (131_072, np.uint32)])
@pytest.mark.parametrize("alpha", [0.125, 0.5])
def test_quantiles_of_groups_match_sorting(device, group_count, dtype, alpha):
    arrays = make_arrays(LARGE_ROW_COUNT, group_count, dtype)
    pages = [[a[part] for a in arrays] for part in (slice(99, None), slice(0, 0), slice(99))]
    expected = compute_quantiles_by_sorting(*arrays, group_count, alpha)
    assert np.isnan(expected).any() == (group_count > 200)
    np.testing.assert_array_equal(
        compute_quantiles(device, pages, group_count, alpha, LARGE_ROW_COUNT), expected
    )


@given(
    st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=40),
    st.sampled_from([0, 0.1, 0.5, 0.9, 1]),
)
def test_one_unweighted_group_matches_numpy(device, values, alpha):
    values = np.array(values, np.float32)
    quantiles = compute_quantiles(
        device, [(values, NO_WEIGHTS, np.empty(0, np.uint8))], 1, alpha, len(values)
    )
    assert quantiles.tolist() == [np.quantile(values, alpha, method="inverted_cdf")]


def test_rows_beyond_the_last_group_are_ignored(device):
    page = np.float32([5, 1, 2]), NO_WEIGHTS, np.uint8([0, 2, 255])
    np.testing.assert_array_equal(compute_quantiles(device, [page], 2, 0.5, 3), [5, np.nan])


def test_workers_agree_on_the_quantiles_of_all_rows(device_type):
    arrays = make_arrays(3000, 7, np.uint8)

    def run_worker(device, reducer, rank):
        pages = [[a[rank::2].copy() for a in arrays]] if rank < 2 else []
        return compute_quantiles(device, pages, 7, 0.75, 3000, reducer)

    np.testing.assert_array_equal(
        run_on_worker_threads(device_type, 3, run_worker),
        [compute_quantiles_by_sorting(*arrays, 7, 0.75)] * 3,
    )
