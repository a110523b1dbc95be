"""The model is independent of the cluster; metrics and callbacks during distributed training."""

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb
from tallyboost.engine.dask import runner

SHORT_JOB = {"n_estimators": 6, "max_depth": 4, "device": "cpu"}


@pytest.mark.parametrize("task", ["binary", "regression", "ranking"])
def test_model_is_identical_for_any_worker_count(clusters, tmp_path, task):
    table = make_table(50_000, task=task, missing=0.1)
    table = table.append_column("weight", [np.random.default_rng(0).lognormal(size=50_000)])
    table = table.append_column("time", [np.arange(50_000) * 10**12])
    data = write_parquet_files(table, tmp_path / "data", [100, 0, 31_000], row_group_size=7000)
    options = {"weight": "weight", "group": "qid" if task == "ranking" else None, **SHORT_JOB}
    options |= {"valid": data / "part-003.parquet"}
    expected = serialize_model(tb.train(data, "label", **options))
    assert serialize_model(tb.train(table, "label", n_jobs=1, **options)) == expected
    for workers in (1, 2, 3):
        model = tb.train(data, "label", client=clusters(workers), **options)
        assert serialize_model(model) == expected
        row_counts = np.array(model.report["rows_per_worker"])
        assert row_counts.sum() == 50_000 and np.abs(row_counts - row_counts.mean()).max() < 4200
        assert (model.report["bytes_exchanged"] > 0) == (workers > 1)


def test_frames_and_files_give_identical_models(clusters, tmp_path):
    client, table = clusters(3), make_table(30_000, task="ranking")
    data, options = write_parquet_files(table, tmp_path / "data", 7), {"group": "qid", **SHORT_JOB}
    expected = serialize_model(tb.train(data, "label", **options))
    lazy_frame = dd.read_parquet(data)
    for frame in (
        lazy_frame,
        client.persist(dd.from_pandas(table.to_pandas(), 5)),
        table.to_pandas(),
    ):
        assert serialize_model(tb.train(frame, "label", client=client, **options)) == expected
    model = tb.train(lazy_frame, "label", **options)
    assert serialize_model(model) == expected
    np.testing.assert_array_equal(model.predict(lazy_frame).compute(), model.predict(table))


def test_persisted_partitions_are_binned_on_their_worker(clusters):
    client = clusters(2)
    owner = sorted(client.nthreads())[1]
    partitions = client.scatter(
        [make_table(9000, seed=s).to_pandas() for s in (0, 1)], workers=[owner]
    )
    frame = dd.from_delayed(partitions, meta=make_table(1).to_pandas()[:0], verify_meta=False)
    assert tb.train(frame, "label", client=client, **SHORT_JOB).report["rows_per_worker"] == [
        0,
        18_000,
    ]


def test_partitions_moved_during_a_job_are_located(clusters, monkeypatch):
    """Dask drops redundant replicas, even the one that the job was assigned to read."""
    client, table = clusters(2), make_table(18_000)
    first, second = sorted(client.nthreads())
    partitions = client.scatter(
        [table.slice(start, 9000).to_pandas() for start in (0, 9000)], workers=[first]
    )
    frame = dd.from_delayed(partitions, meta=make_table(1).to_pandas()[:0], verify_meta=False)
    assign_shards = runner.assign_shards

    def assign_then_move(dataset, *args):
        partitions = [fragment.frame for fragment in dataset.fragments]
        client.gather(client.map(len, partitions, workers=[second]))
        client.cluster.sync(
            client.cluster.scheduler.delete_worker_data, first, [p.key for p in partitions], "moved"
        )
        return assign_shards(dataset, *args)

    monkeypatch.setattr(runner, "assign_shards", assign_then_move)
    model = tb.train(frame, "label", client=client, **SHORT_JOB)
    assert model.report["rows_per_worker"] == [18_000, 0] and not model.report["recoveries"]
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **SHORT_JOB))


def test_the_client_reads_no_training_rows(clusters, tmp_path, monkeypatch):
    data = write_parquet_files(make_table(10_000), tmp_path / "data")
    for method in ("iter_batches", "read_row_groups", "read"):
        monkeypatch.delattr(pq.ParquetFile, method)
    assert len(tb.train(data, "label", client=clusters(2), **SHORT_JOB).ensemble.trees) == 6


def test_model_is_independent_of_local_feature_bundles_and_empty_shards(clusters):
    categories = np.sort(np.random.default_rng(0).integers(0, 30, 9000))
    indicators = {f"is{category}": categories == category for category in range(30)}
    table = pa.table({**indicators, "label": np.sin(categories)})
    model = tb.train(table, "label", client=clusters(3), **SHORT_JOB)
    assert 0 in model.report["rows_per_worker"]
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **SHORT_JOB))


def test_model_is_independent_of_idle_workers_and_missing_classes(clusters):
    for row_count in (50, 9000, 20_000):
        table = make_table(row_count).sort_by("label")
        options = {
            "valid": table.slice(row_count // 3),
            "eval_metric": ["auc", "logloss"],
            **SHORT_JOB,
        }
        model = tb.train(table, "label", client=clusters(4), **options)
        assert serialize_model(model) == serialize_model(tb.train(table, "label", **options))


def test_metrics_are_global(clusters, tmp_path):
    client, valid = clusters(3), make_table(60_000, seed=1).sort_by("f0")
    valid_sets = {
        "sorted": write_parquet_files(valid, tmp_path / "valid"),
        "small": make_table(500, seed=2),
    }
    options = {"valid": valid_sets, "eval_metric": ["auc", "logloss"], **SHORT_JOB}
    model = tb.train(make_table(20_000), "label", client=client, **options)
    exact = roc_auc_score(valid["label"], model.predict(valid))
    assert model.history["sorted"]["auc"][-1] == pytest.approx(exact, abs=1e-4)
    for name, data in valid_sets.items():
        last = {metric: values[-1] for metric, values in model.history[name].items()}
        assert model.evaluate(data, ["auc", "logloss"], client=client) == last


def test_early_stopping_is_the_same_on_a_cluster(clusters):
    options = {"valid": make_table(3000, seed=1), "early_stopping_rounds": 5, "device": "cpu"}
    options |= {"n_estimators": 10_000, "learning_rate": 0.9}
    model = tb.train(make_table(9000), "label", client=clusters(2), **options)
    losses = model.history["valid"]["logloss"]
    assert model.best_iteration == np.argmin(losses) == len(losses) - 6
    assert model.evaluate(options["valid"]) == {"logloss": min(losses)}
    assert serialize_model(model) == serialize_model(tb.train(make_table(9000), "label", **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_callback_receives_each_round_once_and_can_stop_training(clusters, workers):
    observed, table = [], make_table(9000)

    def record_round(state):
        observed.append((state.round, state.metrics["valid"]["logloss"]))
        return state.round == 7

    options = {"client": clusters(workers) if workers else None, "n_estimators": 100_000}
    model = tb.train(table, "label", valid=table, callbacks=[record_round], device="cpu", **options)
    assert observed == list(enumerate(model.history["valid"]["logloss"], 1))
    assert len(observed) == len(model.ensemble.trees) == 7


def test_predictions_are_written_on_the_cluster_in_row_order(clusters, tmp_path):
    table = make_table(30_000).append_column("id", [[f"row {n}" for n in range(30_000)]])
    data = write_parquet_files(table, tmp_path / "data", [10, 17_000], row_group_size=999)
    model = tb.train(data, "label", exclude="id", **SHORT_JOB)
    model.predict_to_parquet(data, tmp_path / "out", keep=["id"], client=clusters(3), device="cpu")
    expected = pa.table({"id": table["id"], "prediction": model.predict(table)})
    assert pq.read_table(tmp_path / "out").equals(expected)
    with pytest.raises(tb.TallyboostError, match="is not empty"):
        model.predict_to_parquet(data, data)
