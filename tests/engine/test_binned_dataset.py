"""Several fits share one `BinnedDataset`, and none of them modifies it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_role_params, make_full_table, serialize_model

import tallyboost as tb
from tallyboost.devices import open_device
from tallyboost.devices.base import as_host_array
from tallyboost.engine.dataset.row_hash import fill_row_hashes, reseed_row_hashes
from tallyboost.engine.store.page_store import PageStore, read_buffer
from tallyboost.engine.trees.learner import TreeLearner

FITS = [
    {"random_state": 1, "max_depth": 3, "colsample_bytree": 1},
    {"random_state": 2, "max_depth": 6, "colsample_bytree": 0.5},
    {"random_state": 1, "max_depth": 4, "colsample_bytree": 0.8},
]


def snapshot_buffers(datasets):
    return [
        {name: as_host_array(read_buffer(array)).tobytes() for name, array in page.buffers.items()}
        for dataset in datasets
        for page in dataset.pages
    ]


def train_on_shared_datasets(monkeypatch, table, options):
    """Return a model for each of FITS. Only the first fit reads `table`."""
    learners, snapshots = [], []
    initialize, close = TreeLearner.initialize, PageStore.close

    def initialize_or_reuse(learner, shards):
        if learners:
            learners[-1].state.close()
            learner._store = learners[0]._store
            learner.initialize_from_datasets(learners[0].datasets)
        else:
            initialize(learner, shards)
        learners.append(learner)
        snapshots.append(snapshot_buffers(learner.datasets))

    with monkeypatch.context() as patch:
        patch.setattr(TreeLearner, "initialize", initialize_or_reuse)
        patch.setattr(PageStore, "close", lambda store: None)
        models = [tb.train(table, "label", **options, **fit) for fit in FITS]
    assert snapshots == [snapshot_buffers(learners[0].datasets)] * len(FITS)
    assert not any("margin" in page for page in snapshots[0])
    close(learners[0]._store)
    return models


@pytest.mark.parametrize("task", ["multiclass", "ranking"])
@pytest.mark.parametrize("budgets", [{}, {"gpu_memory": "2MB", "host_memory": "1MB"}])
def test_fits_on_one_dataset_equal_separate_jobs(two_memories, monkeypatch, task, budgets):
    # Categorical features are excluded, because their folds depend on the seed.
    table = make_full_table(30_000, task).drop_columns(["few", "many"])
    table = table.take(np.random.default_rng(0).permutation(len(table)))  # scatters the queries
    options = {"n_estimators": 3, "max_bin": 32, "subsample": 0.7, "valid": table[:3000]}
    options |= get_role_params(task) | {"device": two_memories}
    models = train_on_shared_datasets(monkeypatch, table, options | budgets)
    assert (models[0].report["bytes_on_disk"] > 0) == bool(budgets)
    for model, fit in zip(models, FITS, strict=True):
        expected = tb.train(table, "label", **options, **fit)
        assert serialize_model(model) == serialize_model(expected)
        assert model.history == expected.history


@given(st.integers(0, 2**32 - 100), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_reseeded_hashes_equal_those_computed_from_row_indices(first_row, old_seed, seed):
    old_hashes, actual, expected = np.empty((3, 100), np.uint32)
    with open_device("cpu") as device:
        device.run_kernel(fill_row_hashes, 100, first_row, old_seed, old_hashes)
        device.run_kernel(fill_row_hashes, 100, first_row, seed, expected)
        device.run_kernel(reseed_row_hashes, 100, old_hashes, old_seed, seed, actual)
    np.testing.assert_array_equal(actual, expected)
