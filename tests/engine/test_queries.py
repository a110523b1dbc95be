"""A query's rows are collected on one worker, wherever they are stored."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import ndcg_score
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb

FAST_PARAMS = {"group": "qid", "n_estimators": 4, "max_depth": 4, "device": "cpu"}
ID_ENCODINGS = {
    "integers": lambda ids: ids,
    "high bits": lambda ids: ids.astype(np.uint64) << np.uint64(51),
    "strings": lambda ids: [f"qüery {n}" for n in ids],
    "dictionary": lambda ids: pa.array([str(n) for n in ids]).dictionary_encode(),
    "floats": lambda ids: ids / 2,
}


def make_queries(scattered):
    table = make_table(40_000, task="ranking")
    ids = np.arange(40_000) // 8
    return table, np.random.default_rng(0).permutation(ids) if scattered else ids


@pytest.mark.parametrize("id_encoding", ID_ENCODINGS)
@pytest.mark.parametrize("scattered", [False, True])
def test_queries_spanning_workers_are_counted_and_scored_once(
    clusters, tmp_path, id_encoding, scattered
):
    table, ids = make_queries(scattered)
    in_memory = table.set_column(6, "qid", [ids])
    data = write_parquet_files(
        table.set_column(6, "qid", [ID_ENCODINGS[id_encoding](ids)]), tmp_path / "data", 7
    )
    model = tb.train(data, "label", valid=data, client=clusters(3), **FAST_PARAMS)
    assert model.report["queries"] == 5000
    assert serialize_model(model) == serialize_model(
        tb.train(in_memory, "label", valid=in_memory, **FAST_PARAMS)
    )
    assert max(model.report["rows_per_worker"]) < 14_500
    assert model.report["rows_moved"] > 20_000 if scattered else model.report["rows_moved"] < 16
    order = np.argsort(ids, kind="stable").reshape(5000, 8)
    gains, scores = 2.0 ** table["label"].to_numpy()[order] - 1, model.predict(table)[order]
    expected = ndcg_score(gains, scores, k=10) + (gains.sum(axis=1) == 0).mean()
    assert model.history["valid"]["ndcg@10"][-1] == pytest.approx(expected, abs=1e-6)


def test_shuffle_uses_several_bounded_exchanges(clusters):
    # With 8,200 features, a batch of the shuffle is 4,096 rows.
    narrow, ids = make_table(20_480, task="ranking"), np.arange(20_480) % 700
    filler = pa.array(np.zeros(20_480, np.float32))
    columns = {f"z{n}": filler for n in range(8200)} | narrow.to_pydict() | {"qid": ids}
    options = {**FAST_PARAMS, "n_estimators": 1, "max_bin": 4}
    model = tb.train(pa.table(columns), "label", client=clusters(2), **options)
    assert model.report["rows_moved"] > 2 * 4096
    expected = tb.train(pa.table(columns), "label", **options)
    assert serialize_model(model) == serialize_model(expected)


def test_one_long_query_across_every_worker_and_many_of_one_row(clusters):
    table = make_table(30_000, task="ranking")
    table = table.set_column(6, "qid", [np.where(np.arange(30_000) % 3, -1, np.arange(30_000))])
    model = tb.train(table, "label", client=clusters(4), **FAST_PARAMS)
    assert model.report["queries"] == 10_001
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **FAST_PARAMS))


def test_row_and_query_weights_multiply(device_type):
    table, ids = make_queries(scattered=True)
    random, options = np.random.default_rng(1), {**FAST_PARAMS, "device": device_type}
    row_weights = random.choice([0.5, 1, 4], 40_000)
    query_weights = random.permutation(np.arange(5000) % 2 * 2.0)  # a mean of 1
    table = table.set_column(6, "qid", [ids]).append_column("row_w", [row_weights])
    both = table.append_column("query_w", [query_weights[ids]])
    model = tb.train(both, "label", weight="row_w", group_weight="query_w", valid=both, **options)
    product = table.set_column(8, "row_w", [row_weights * query_weights[ids]])
    expected = tb.train(product, "label", weight="row_w", **options)
    np.testing.assert_array_equal(model.predict(table), expected.predict(table))
    expected_ndcg = expected.evaluate(product.filter(query_weights[ids] > 0), device=device_type)[
        "ndcg@10"
    ]
    assert model.history["valid"]["ndcg@10"][-1] == pytest.approx(expected_ndcg, abs=1e-7)
    with pytest.raises(tb.TallyboostError, match="'row_w' differs between rows of one query"):
        tb.train(table, "label", group_weight="row_w", **options)
