"""Memory budgets change the tiers and transfers of pages, and never the model."""

import contextlib
import errno
import gc
import os
import weakref

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    get_role_params,
    make_full_table,
    make_table,
    serialize_model,
    write_parquet_files,
)

import tallyboost as tb
from tallyboost.data import row_ranges
from tallyboost.devices import Device
from tallyboost.engine.store.page_store import Page
from tallyboost.engine.store.streaming import PageStreamer
from tallyboost.engine.trees import learner, memory_plan

WIDE_TABLE = make_table(60_000, 100, missing=0.1)
BASE_PARAMS = {"n_estimators": 3, "max_bin": 32, "subsample": 1, "colsample_bynode": 1}
MULTICLASS = {"objective": "multi:softprob"}
GROWTH_PARAMS = [
    {},
    {"subsample": 0.2, "colsample_bytree": 0.6},
    {"subsample": 0.1, "sampling_method": "gradient_based", "colsample_bylevel": 0.7},
    {"subsample": 0.9, "colsample_bytree": 0.9, "min_child_samples": 30},
    {"max_leaves": 12, "max_depth": 0, "grow_policy": "lossguide", "colsample_bynode": 0.5},
    {"monotone_constraints": {"f0": 1}, "interaction_constraints": [["f0", "few"], ["f1", "f2"]]},
]
OBJECTIVES = {
    "binary": [{"eval_metric": ["auc", "ne"]}, {"negative_sampling_rate": 0.3}],
    "multiclass": [MULTICLASS],
    "regression": [{"objective": "reg:tweedie"}, {"objective": "reg:quantileerror"}],
    "ranking": [{}, {"objective": "rank:pairwise", "lambdarank_pair_method": "mean"}],
}


@st.composite
def draw_job(draw):
    task, seed = draw(st.sampled_from(list(OBJECTIVES))), draw(st.integers(0, 9))
    table = make_full_table(14_000, task, seed, features=draw(st.sampled_from([8, 70])))
    if draw(st.booleans()):  # scatters the queries
        table = table.take(np.random.default_rng(seed).permutation(len(table)))
    options = {
        **BASE_PARAMS,
        "max_depth": 4,
        "valid": table.slice(0, 5000),
        **get_role_params(task),
    }
    options |= draw(st.sampled_from(GROWTH_PARAMS))
    return table, options | draw(st.sampled_from(OBJECTIVES[task]))


@settings(max_examples=25)
@given(
    job=draw_job(), gpu=st.sampled_from(["2.5MB", "4MB"]), host=st.sampled_from([1, "2MB", "1GB"])
)
def test_model_is_independent_of_memory_tiers(two_memories, job, gpu, host):
    table, options = job[0], job[1] | {"device": two_memories}
    constrained = tb.train(table, "label", gpu_memory=gpu, host_memory=host, **options)
    assert serialize_model(constrained) == serialize_model(tb.train(table, "label", **options))


@settings(max_examples=25)
@given(
    job=draw_job(),
    workers=st.integers(2, 3),
    memory=st.sampled_from([None, "2.5MB"]),
    voting=st.sampled_from(["off", "exact"]),
)
def test_model_is_independent_of_worker_count(clusters, job, workers, memory, voting):
    table, options = job[0], job[1] | {"device": "cpu"}
    cluster_options = {"client": clusters(workers), "host_memory": memory, "voting": voting}
    distributed = tb.train(table, "label", **cluster_options, **options)
    assert serialize_model(distributed) == serialize_model(tb.train(table, "label", **options))


@pytest.mark.parametrize(
    "extra_params", [{}, {"monotone_constraints": {"f0": 1}, "subsample": 0.8}]
)
def test_refitted_leaves_update_rows_below_pruned_splits(device_type, tmp_path, extra_params):
    table = make_table(6000, task="regression")
    options = {"objective": "reg:absoluteerror", "grow_policy": "lossguide", "max_leaves": 63}
    options |= {"max_depth": 0, "max_bin": 32, "device": device_type, **extra_params}
    expected = tb.train(table, "label", n_estimators=60, **options)
    tb.train(table, "label", n_estimators=20, checkpoint=tmp_path, **options)
    resumed = tb.train(table, "label", n_estimators=60, checkpoint=tmp_path, **options)
    assert (
        serialize_model(resumed) == serialize_model(expected)
        and expected.evaluate(table)["mae"] < 0.5
    )


def test_tiers_fill_in_order_and_within_their_budgets(two_memories):
    def train_and_report(**budgets):
        return tb.train(WIDE_TABLE, "label", device=two_memories, **BASE_PARAMS, **budgets).report

    resident = train_and_report()
    assert resident["bytes_streamed"] == resident["bytes_on_host"] == resident["bytes_on_disk"] == 0
    on_host, spilled = (
        train_and_report(gpu_memory="3MB"),
        train_and_report(gpu_memory="3MB", host_memory="6MB"),
    )
    assert on_host["bytes_on_gpu"] < 2e6 and on_host["bytes_on_disk"] == 0
    assert 2e6 < spilled["bytes_on_host"] <= 4e6 and spilled["bytes_on_disk"] > 5e6
    assert spilled["bytes_streamed_from_disk"] > 0 == on_host["bytes_streamed_from_disk"]
    # Reading every page at every depth, and again for the leaves, would be 7 passes a tree.
    assert 1 < on_host["bytes_streamed"] / (3 * 60_000 * 128) < 5


@pytest.mark.parametrize("method", ["uniform", "gradient_based"])
@pytest.mark.parametrize("capacity_factor", [1.12, 0.1])  # 0.1 forces a reallocation
def test_sample_that_fits_is_transferred_once_per_tree(
    two_memories, monkeypatch, method, capacity_factor
):
    monkeypatch.setattr(memory_plan, "SAMPLE_CAPACITY_FACTOR", capacity_factor)
    options = BASE_PARAMS | {"subsample": 0.1, "sampling_method": method, "device": two_memories}
    model = tb.train(WIDE_TABLE, "label", gpu_memory="6MB", **options)
    assert serialize_model(model) == serialize_model(tb.train(WIDE_TABLE, "label", **options))
    assert 0.09 < model.report["bytes_streamed"] / (3 * 60_000 * 100) < 0.7


def test_one_long_row_group_and_scoring_fit_a_small_budget(device_type, tmp_path):
    table = make_full_table(100_000, "multiclass")
    budgets = {"gpu_memory": "3MB", "host_memory": "3MB"}
    data = write_parquet_files(table, tmp_path / "data", 1, row_group_size=100_000)
    options = {**BASE_PARAMS, **get_role_params("multiclass"), **MULTICLASS, "device": device_type}
    model = tb.train(data, "label", **options, **budgets)
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **options))
    expected = model.evaluate(table, device=device_type)
    assert model.evaluate(data, device=device_type, **budgets) == expected
    model.predict_to_parquet(data, tmp_path / "out", keep=["qid"], device=device_type, **budgets)
    written = pq.read_table(tmp_path / "out")
    assert written["qid"].equals(table["qid"])
    actual = np.stack(written["prediction"].to_numpy())
    np.testing.assert_array_equal(actual, model.predict(table, device=device_type))


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("exception", [None, KeyboardInterrupt, ZeroDivisionError])
def test_spill_files_are_private_and_always_removed(clusters, tmp_path, workers, exception):
    client, file_stats = clusters(workers) if workers else None, []

    def stat_spill_files():
        directory = str(tmp_path)
        links = (f"/proc/{pid}/fd/{fd}" for pid in pids for fd in os.listdir(f"/proc/{pid}/fd"))
        return [os.stat(link) for link in links if directory in os.path.realpath(link)]

    def record_spill_files(state):
        file_stats.extend(stat_spill_files())
        if exception:
            raise exception
        return True

    pids = client.run(os.getpid).values() if client else [os.getpid()]
    options = BASE_PARAMS | {
        "n_estimators": 10**6,
        "host_memory": "3MB",
        "spill_directory": tmp_path,
    }
    with pytest.raises(exception) if exception else contextlib.nullcontext():
        tb.train(
            WIDE_TABLE,
            "label",
            client=client,
            callbacks=[record_spill_files],
            device="cpu",
            **options,
        )
    assert [(s.st_mode & 0o077, s.st_nlink) for s in file_stats] == [(0, 0)] * max(workers, 1)
    assert not stat_spill_files() and not list(tmp_path.iterdir())


def test_spill_errors_name_the_cause_and_the_parameter(monkeypatch, tmp_path):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    options = {**BASE_PARAMS, "host_memory": "3MB", "device": "cpu"}
    with pytest.raises(tb.TallyboostError, match=r"absent.*No such file.*spill_directory"):
        tb.train(WIDE_TABLE, "label", spill_directory=tmp_path / "absent", **options)
    monkeypatch.setattr(os, "pwritev", raise_disk_full)
    with pytest.raises(tb.TallyboostError, match=r"No space left.*spill_directory"):
        tb.train(WIDE_TABLE, "label", **options)


@pytest.mark.parametrize(("damage", "message"), [("remove", "is missing"), ("corrupt", "damaged")])
def test_error_names_a_file_damaged_between_passes(monkeypatch, tmp_path, damage, message):
    data, build_setup = write_parquet_files(WIDE_TABLE, tmp_path / "data"), learner.build_tree_setup
    path = data / "part-001.parquet"

    def build_setup_then_damage(*args):
        setup = build_setup(*args)
        content = path.read_bytes()
        path.unlink() if damage == "remove" else path.write_bytes(bytes(99_000) + content[99_000:])
        return setup

    monkeypatch.setattr(learner, "build_tree_setup", build_setup_then_damage)
    with pytest.raises(tb.TallyboostError, match=f"(?s)part-001.parquet.*{message}"):
        tb.train(data, "label", host_memory="8MB", device="cpu", **BASE_PARAMS)


def test_13000_columns_at_depth_12_fit_or_raise_with_an_estimate():
    values = np.random.default_rng(0).integers(0, 30, (13_000, 300)).astype(np.float32)
    table = pa.table({"label": values[0] + values[1], **{f"f{n}": v for n, v in enumerate(values)}})
    options = {"max_depth": 12, "n_estimators": 1, "device": "cpu", "objective": "reg:squarederror"}
    fitted = tb.train(table, "label", host_memory="400MB", **options)
    assert serialize_model(fitted) == serialize_model(tb.train(table, "label", **options))
    with pytest.raises(tb.TallyboostError, match=r"at least \d\d\.\d MB .* of host_memory"):
        tb.train(table, "label", host_memory="100MB", **options)


@given(st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)), max_size=5), max_size=3))
def test_ranges_behave_as_sets(range_lists):
    ranges = [
        np.array([(start, start + size) for start, size in part], np.int64) for part in range_lists
    ]
    rows = {row for part in ranges for start, stop in part for row in range(start, stop)}
    merged = row_ranges.merge_ranges(ranges)
    assert row_ranges.count_range_rows(merged) == len(rows)
    covered = row_ranges.contains_ranges(merged, np.arange(50), np.arange(50) + 3)
    assert covered.tolist() == [{n, n + 1, n + 2} <= rows for n in range(50)]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("binary", {"n_estimators": 2}),
        ("binary", {"n_estimators": 2, "host_memory": "4MB", "gpu_memory": "4MB"}),
        ("ranking", {"n_estimators": 2, **get_role_params("ranking"), "subsample": 0.5}),
        (
            "multiclass",
            {"n_estimators": 1, **get_role_params("multiclass"), **MULTICLASS, "max_leaves": 9},
        ),
        ("binary", {"learner": "linear", "epochs": 1}),
    ],
)
def test_job_frees_its_memory_without_the_garbage_collector(device_type, task, options):
    """GPU memory is one pool, and any live array or device would retain all of it."""
    table = make_full_table(20_000, task) if "weight" in options else make_table(20_000)
    tb.train(table, "label", valid=table, device=device_type, **options).evaluate(
        table, device=device_type
    )

    def find_instances():
        return [o for o in gc.get_objects() if issubclass(type(o), (Page, PageStreamer, Device))]

    gc.collect()
    gc.disable()
    try:
        before = weakref.WeakSet(find_instances())
        model = tb.train(table, "label", valid=table, device=device_type, **options)
        model.evaluate(table, device=device_type)
        leaked = [instance for instance in find_instances() if instance not in before]
    finally:
        gc.enable()
    assert not leaked
