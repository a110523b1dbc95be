"""Cases in which other boosting libraries on Dask return wrong results, raise or crash.

Other such cases are in the test modules of their components:

- the same model on any workers, an empty file, idle workers, workers that lack a class, metrics of
  a sorted set, early stopping, and unmodified `dd.read_parquet`: test_cluster.py
- queries that span files or are noncontiguous, and row with query weights: test_queries.py
- reversed, extra and missing columns, each type by itself, and three classes for a logistic
  objective: test_inputs.py
"""

import datetime
import decimal
import itertools
import tracemalloc
from dataclasses import replace

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, start_cpu_cluster, write_parquet_files
from tree_support import make_grower

import tallyboost as tb
from tallyboost.data.schema import ColumnRoles
from tallyboost.engine.dataset.row_hash import compute_row_hashes
from tallyboost.engine.store.page_store import MAX_PAGE_ROWS
from tallyboost.engine.store.writer import compute_page_offsets
from tallyboost.io.reader import BlockReader
from tallyboost.io.schema_inference import infer_schema
from tallyboost.io.sharding import assign_shards
from tallyboost.io.source import open_data_source
from tallyboost.params.definitions import Params

EXACT_FIT_PARAMS = {
    "n_estimators": 1,
    "learning_rate": 1,
    "reg_lambda": 0,
    "objective": "reg:squarederror",
}
CATEGORY_MEANS = {"a": 0.0, "b": 1.0, "c": 2.0, "d": 3.0}


def make_category_frame(names, order=None):
    values = list(names) * 300
    column = pd.Categorical(values, categories=list(order or names))
    return pd.DataFrame({"town": column, "label": [CATEGORY_MEANS.get(name, 0) for name in values]})


def test_a_frames_partitions_are_read_back_after_dask_spills_them(tmp_path):
    def spill_all(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    table, options = make_table(20_000), {"n_estimators": 2, "device": "cpu"}
    with start_cpu_cluster(1, memory_limit="2GB") as client:
        frame = client.persist(dd.read_parquet(write_parquet_files(table, tmp_path / "data", 4)))
        client.gather(distributed.futures_of(frame))
        assert all(client.run(spill_all).values())
        model = tb.train(frame, "label", client=client, **options)
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **options))


def test_scores_depend_on_category_values_not_codes(device_type, clusters, tmp_path):
    make_category_frame("abc").to_parquet(tmp_path / "0.parquet")
    make_category_frame("bcd").to_parquet(tmp_path / "1.parquet")
    models = [tb.train(tmp_path, "label", device=device_type, **EXACT_FIT_PARAMS)]
    for data in (tmp_path, dd.read_parquet(tmp_path)):
        models.append(tb.train(data, "label", client=clusters(2), device="cpu", **EXACT_FIT_PARAMS))
    for model, order in itertools.product(models, ["abcd", "dcba", "zbdac"]):
        scores = model.predict(make_category_frame("abcd", order), device=device_type)[:4]
        np.testing.assert_allclose(scores, [0, 1, 2, 3], atol=1e-3)


@pytest.mark.parametrize("category_count", [4, 400])
def test_an_unseen_category_is_not_scored_as_null(device_type, category_count):
    codes = np.arange(8000) % category_count
    is_null = np.arange(8000) % 7 == 0
    table = pa.table(
        {"town": pa.array(codes.astype(str), mask=is_null), "label": codes % 2 + 9 * is_null}
    )
    model = tb.train(table, "label", device=device_type, **EXACT_FIT_PARAMS)
    unseen, null, *seen = model.predict(
        pa.table({"town": ["new", None, "0", "1"]}), device=device_type
    )
    assert null > 5 > max(unseen, *seen)


def test_time_sorted_files_train_one_accurate_model_on_any_worker_count(clusters, tmp_path):
    time = np.linspace(0, 1, 40_000)
    data = write_parquet_files(
        pa.table({"t": time, "label": np.sin(20 * time)}), tmp_path / "data", 8
    )
    options = {"n_estimators": 15, "learning_rate": 0.5, "device": "cpu"}
    model = tb.train(data, "label", **options)
    assert model.evaluate(data, "rmse")["rmse"] < 0.025
    for worker_count in (2, 3):
        other = tb.train(data, "label", client=clusters(worker_count), **options)
        assert serialize_model(other) == serialize_model(model)


def test_sampling_is_deterministic_across_runs(device_type, clusters):
    table = make_table(20_000, missing=0.1)
    options = {"subsample": 0.5, "colsample_bytree": 0.7, "colsample_bynode": 0.7}
    options |= {"n_estimators": 4, "max_depth": 4}
    for backend in ({"device": device_type}, {"device": "cpu", "client": clusters(3)}):
        models = {serialize_model(tb.train(table, "label", **options, **backend)) for _ in range(4)}
        assert len(models) == 1
    seeded = (tb.train(table, "label", random_state=n, **options).predict(table) for n in (1, 2))
    assert not np.array_equal(*seeded)


def test_three_classes_train_as_multiclass_but_not_as_a_logistic_model():
    table = make_category_frame("abc").astype({"label": int})
    model = tb.train(table, "label", objective="multi:softprob", n_estimators=3)
    assert model.predict(table, "class")[:3].tolist() == model.classes == [0, 1, 2]
    for objective in ("binary:logistic", "reg:logistic"):
        with pytest.raises(tb.TallyboostError, match="'label'"):
            tb.train(table, "label", objective=objective)


def test_mixed_dtypes_train_from_any_frame_type(clusters, tmp_path):
    codes = np.random.default_rng(0).integers(0, 2, (6, 2000))
    choices = {
        "name": pa.array(["x", None]),
        "at": pa.array([0, 1], pa.timestamp("s", "UTC")),
        "day": pa.array([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
        "cost": pa.array([decimal.Decimal("0.1"), decimal.Decimal("0.2")]),
        "paid": pa.array([True, None]),
        "price[usd]:x": pa.array([-np.inf, np.inf]),
    }
    columns = {name: v.take(c) for (name, v), c in zip(choices.items(), codes, strict=True)}
    table = pa.table({**columns, "label": 2.0 ** np.arange(6) @ codes})
    data = write_parquet_files(table, tmp_path / "data", 5)
    frames = [table.to_pandas().astype({"paid": "boolean"})]
    frames += [table.to_pandas(types_mapper=pd.ArrowDtype), dd.read_parquet(data)]
    frames += [dd.read_parquet(data, dtype_backend="pyarrow")]
    for source, client in itertools.product([data, *frames], [None, clusters(2)]):
        model = tb.train(
            source,
            "label",
            client=client,
            max_depth=6,
            level_l2=0,
            device="cpu",
            **EXACT_FIT_PARAMS,
        )
        np.testing.assert_allclose(model.predict(table), table["label"], atol=0.01)


def test_a_one_file_validation_set_on_four_workers(clusters, tmp_path):
    pq.write_table(make_table(300, seed=1), tmp_path / "valid.parquet")
    options = {"valid": tmp_path / "valid.parquet", "n_estimators": 3, "device": "cpu"}
    model = tb.train(make_table(20_000), "label", client=clusters(4), **options)
    assert serialize_model(model) == serialize_model(
        tb.train(make_table(20_000), "label", **options)
    )


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:pairwise", "rank:map"])
def test_long_single_and_uniform_queries_train(device_type, objective):
    table, row = make_table(24_000), np.arange(24_000)
    ids = np.select([row < 20_000, row < 22_000], [-1, row], row // 10)
    labels = np.where(row < 22_000, table["label"], ids % 2)
    table = table.set_column(6, "label", [labels]).append_column("qid", [ids])
    options = {"group": "qid", "objective": objective, "n_estimators": 5, "max_depth": 3}
    model = tb.train(table, "label", device=device_type, **options)
    scores = model.predict(table)[:20_000]
    assert model.report["queries"] == 1 + 2000 + 200 and np.isfinite(scores).all()
    assert labels[np.argsort(-scores)[:1000]].mean() > 0.75  # half of all are relevant
    no_pairs = tb.train(table.slice(20_000), "label", device=device_type, **options)
    assert np.ptp(no_pairs.predict(table)) == 0


@pytest.mark.parametrize("category_count", [257, 1_000_000])
def test_many_categories_train_within_the_budget(device_type, tmp_path, category_count):
    codes = np.append(np.arange(category_count), np.arange(100_000) % 257)
    table = pa.table({"id": pa.array(codes).cast(pa.string()), "label": codes % 2 * 1.0})
    data = write_parquet_files(table, tmp_path / "data")
    budgets = {"host_memory": "200MB", "gpu_memory": "200MB"}
    # This runs first, so that compilation is not traced.
    unbudgeted = tb.train(data, "label", device=device_type, **EXACT_FIT_PARAMS)
    tracemalloc.start()
    try:
        model = tb.train(data, "label", device=device_type, **budgets, **EXACT_FIT_PARAMS)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    assert len(model.ensemble.encodings[0].keys) == category_count
    np.testing.assert_allclose(model.predict(table[:257]), codes[:257] % 2, atol=0.02)
    assert serialize_model(model) == serialize_model(unbudgeted)


def test_row_indices_above_32_bits_are_sharded_read_and_paged(device, tmp_path):
    """The dataset lists one file 4,100 times, and only the last block is read."""
    length, copies = 2**20 + 1, 4100
    pq.write_table(pa.table({"x": np.arange(length), "label": np.zeros(length)}), tmp_path / "rows")
    source = open_data_source(tmp_path)
    dataset = replace(source, fragments=source.fragments * copies)
    rows, shards = length * copies, assign_shards(dataset, 1, ["first", "second"])
    assert min(shard.row_count for shard in shards) > 2**31
    assert sum(shard.row_count for shard in shards) == rows

    offsets = shards[1].block_ranges[0].offsets
    assert offsets[-2] > 2**32 and offsets[-1] == rows
    # Assign only the missing rows, as after a worker failure.
    (remainder,) = assign_shards(dataset, 1, [None], [np.array([[0, offsets[-2]]])])
    schema = infer_schema(dataset, ColumnRoles("label"), None, (), ())
    (block,) = BlockReader(device, schema).read_blocks(remainder)
    expected = np.arange(offsets[-2], rows) % length
    np.testing.assert_array_equal(device.to_host(block.keys[0][0]), expected)

    wrapped = replace(block, first_row=block.first_row % 2**32)
    assert (
        compute_row_hashes(device, block, 0) != compute_row_hashes(device, wrapped, 0)
    ).mean() > 0.99
    pages = compute_page_offsets(rows, MAX_PAGE_ROWS, None)
    assert pages[-1] == rows and 0 < np.diff(pages).min() <= np.diff(pages).max() < 2**31


@pytest.mark.skipif(psutil.virtual_memory().available < 6 << 30, reason="needs 2.2 GB")
def test_bins_at_offsets_above_int32_are_split(device):
    """All nonzero bins are at offsets above 2**31, in both row-major and column-major order."""
    rows, feature_count = 2**19, 4104
    bins, label = np.zeros((feature_count, rows), np.uint8), np.zeros(rows, np.float32)
    bins[-1, -1000:] = label[-1000:] = 1
    assert (rows - 1000) * feature_count > 2**31 and (feature_count - 1) * rows > 2**31
    problem = bins, np.array([3] + [2] * (feature_count - 1)), label, np.ones(rows, np.float32)
    params = Params.from_kwargs(
        {"max_depth": 2, "subsample": 1, "colsample_bynode": 1, **EXACT_FIT_PARAMS}
    )
    grower, (page,), _ = make_grower(device, problem, params, [0, rows])
    assert grower.grow_trees(1, "off")[0]().feature[0] == feature_count - 1
    np.testing.assert_allclose(device.to_host(page.margin[0]), label, atol=1e-3)
