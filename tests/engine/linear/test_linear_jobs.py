"""The same linear model on any workers, threads or budget, and after any interruption."""

import dask
import numpy as np
import pyarrow as pa
import pytest
from faults import inject_worker_loss
from linear_support import (
    DISTRIBUTED_CASES,
    FAULT_POINTS,
    ROLE_PARAMS,
    SPARSE_COLUMNS,
    make_mixed_table,
    train_linear,
)
from support import make_table, serialize_model, start_cpu_cluster, write_parquet_files

import tallyboost as tb

TABLE = make_mixed_table(20_000)
OPTIONS = {**ROLE_PARAMS, "valid": TABLE.slice(0, 9000), "epochs": 4, "tolerance": 0, "timeout": 60}


@pytest.mark.parametrize(("task", "params"), DISTRIBUTED_CASES)
def test_model_is_independent_of_worker_and_thread_counts(clusters, tmp_path, task, params):
    table = make_mixed_table(20_000, task)
    options = {**OPTIONS, **params, "valid": table.slice(0, 5000)}
    expected = serialize_model(train_linear(table, n_jobs=1, **options))
    assert serialize_model(train_linear(table, n_jobs=2, **options)) == expected
    distributed_model = train_linear(
        write_parquet_files(table, tmp_path / "data", 5), client=clusters(3), **options
    )
    assert (
        serialize_model(distributed_model) == expected
        and sum(distributed_model.report["rows_per_worker"]) == 20_000
    )


@pytest.mark.parametrize("params", [{}, {"partitions": 40, "combine_interval": 250}])
def test_model_is_independent_of_memory_budget(device_type, params):
    options = {**OPTIONS, **params, "device": device_type}
    small_model = train_linear(TABLE, host_memory="1MB", gpu_memory="1MB", **options)
    assert small_model.report["bytes_on_disk"] and small_model.report["bytes_streamed_from_disk"]
    assert serialize_model(small_model) == serialize_model(train_linear(TABLE, **options))


@pytest.mark.parametrize("row_count", [19_999, 30_001])  # so that pages differ in size
def test_model_is_independent_of_page_tiers(two_memories, row_count):
    table, options = make_mixed_table(row_count), {**OPTIONS, "device": two_memories, "epochs": 2}
    expected, mixed_tier_count = serialize_model(train_linear(table, **options)), 0
    for host in range(500_000, 3_000_000, 400_000):
        small_model = train_linear(table, gpu_memory="1MB", host_memory=host, **options)
        mixed_tier_count += bool(
            small_model.report["bytes_on_host"] and small_model.report["bytes_on_disk"]
        )
        assert serialize_model(small_model) == expected
    assert mixed_tier_count > 2


@pytest.mark.gpu
def test_gpu_with_many_partitions_is_deterministic_and_matches_cpu_loss():
    table = make_table(2_000_000, 40)
    first, second, cpu = (
        train_linear(table, valid=table, device=d) for d in ("cuda", "cuda", "cpu")
    )
    assert first.report["partitions"] > 900 and serialize_model(first) == serialize_model(second)
    losses = [model.history["valid"]["logloss"][-1] for model in (first, cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_random_state_changes_coefficients():
    first, second = (train_linear(TABLE, random_state=seed, **OPTIONS) for seed in (0, 1))
    assert first.coefficients != second.coefficients


def test_rare_features_are_exchanged_sparsely(clusters):
    rng, row_count = np.random.default_rng(0), 16_384
    offsets, indices = np.arange(row_count + 1) * 10, rng.integers(0, 1 << 26, row_count * 10)
    lists = [pa.LargeListArray.from_arrays(offsets, a) for a in (indices, np.ones(row_count * 10))]
    table = pa.table([rng.integers(0, 2, row_count), *lists], ["label", *SPARSE_COLUMNS])
    model = train_linear(
        table, sparse=SPARSE_COLUMNS, epochs=1, learning_rate=0.1, client=clusters(3)
    )
    assert len(model.coefficients) == len(set(indices.tolist()))
    # An entry takes 12 bytes to each of two peers, in the epoch and in each of up to five trials.
    assert model.report["bytes_exchanged"] < 6 * 2 * 13 * len(indices)


@pytest.mark.parametrize(("rank", "point"), FAULT_POINTS)
def test_model_is_independent_of_worker_loss(tmp_path, rank, point):
    data, observed = write_parquet_files(TABLE, tmp_path / "data"), []
    options = {**OPTIONS, "optimizer": {"name": "sgd", "momentum": 0.5}}
    config = {"distributed.deploy.lost-worker-timeout": "1h"}
    with (
        dask.config.set(config),
        start_cpu_cluster(2) as client,
        inject_worker_loss(client, [rank], point),
    ):
        model = train_linear(
            data, client=client, callbacks=lambda r: observed.append(r.round), **options
        )
    assert model.report["recoveries"] >= 1 and observed == [1, 2, 3, 4]
    assert serialize_model(model) == serialize_model(train_linear(data, **options))


@pytest.mark.parametrize("params", [{"optimizer": "adam"}, {"early_stopping_rounds": 9, "l1": 1}])
def test_a_checkpoint_resumes_to_the_same_model(device_type, tmp_path, params):
    options, observed = {**OPTIONS, **params, "device": device_type, "epochs": 6}, []
    options["valid"] = make_mixed_table(2000, seed=9)
    train_linear(TABLE, checkpoint=tmp_path, **options | {"epochs": 3})
    resumed = train_linear(
        TABLE, checkpoint=tmp_path, callbacks=lambda r: observed.append(r.round), **options
    )
    assert observed == [4, 5, 6] and serialize_model(resumed) == serialize_model(
        train_linear(TABLE, **options)
    )
    assert serialize_model(train_linear(TABLE, checkpoint=tmp_path, **options)) == serialize_model(
        resumed
    )
    assert len(list(tmp_path.glob("epoch-*"))) <= 2


def test_checkpoint_resumes_during_lbfgs(device_type, tmp_path):
    options = {**OPTIONS, "device": device_type, "epochs": 10}
    early = train_linear(TABLE, checkpoint=tmp_path, **options | {"epochs": 6})
    resumed = train_linear(TABLE, checkpoint=tmp_path, **options)
    assert serialize_model(resumed) == serialize_model(train_linear(TABLE, **options))
    assert resumed.coefficients != early.coefficients


def test_checkpoint_rejects_a_different_job(tmp_path):
    options = {**OPTIONS, "checkpoint": tmp_path}
    train_linear(TABLE, **options)
    flipped = TABLE.set_column(0, "f0", [-TABLE["f0"].to_numpy()])
    for data, overrides, message in [
        (flipped, {}, "other values in the training data"),
        (TABLE, {"l2": 2}, r"l2 = [\d.]+, not 2.0"),
        (TABLE, {"epochs": 2}, "no longer has the weights"),
    ]:
        with pytest.raises(tb.TallyboostError, match=message):
            train_linear(data, **options | overrides)


def test_callbacks_and_early_stopping_select_the_final_epoch():
    stopped = train_linear(TABLE, callbacks=lambda state: state.round == 2, **OPTIONS)
    assert stopped.coefficients == train_linear(TABLE, **OPTIONS | {"epochs": 2}).coefficients
    sample, options = TABLE.slice(10_000, 300), {**OPTIONS, "l2": 0, "epochs": 50}
    model = train_linear(sample, early_stopping_rounds=2, **options)
    losses = model.history["valid"]["logloss"]
    assert len(losses) == model.best_iteration + 3 < 50
    assert model.evaluate(options["valid"])["logloss"] == pytest.approx(min(losses), rel=1e-5)
