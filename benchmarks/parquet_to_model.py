"""Times entire jobs, from Parquet files to a model, on a warm local cluster against the peers.

    python benchmarks/parquet_to_model.py --gpus 1 --rounds 500 higgs
    python benchmarks/parquet_to_model.py --workers 4 4000000x28 1000000x136:rank

With --gpus, the peer is XGBoost in this process, reading with PyArrow into CuPy. With --workers,
the peers are xgboost.dask and lightgbm.dask on the same cluster, with their frames persisted.
Each library first trains three rounds untimed: the peers on a sample, and tallyboost on the data,
so that every kernel is compiled.
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import distributed
import libraries
import numpy as np
import workloads
import xgboost

import tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client

FILE_COUNT = 16


def run_tallyboost(client, data_path, is_ranking, rounds):
    group, device = "query" if is_ranking else None, "cuda" if client.on_gpus else "cpu"
    options = {"group": group, "n_estimators": rounds, "device": device, **workloads.COMMON_PARAMS}
    model = tb.train(data_path, "label", client=client, **options)
    seconds = {phase: round(value, 2) for phase, value in model.report["seconds"].items()}
    detail = f"{model.report['reader']} {seconds}"
    return lambda test: model.predict(test.to_table(), "margin"), detail


def get_xgboost_params(is_ranking):
    return {
        "objective": "rank:ndcg" if is_ranking else "binary:logistic",
        **workloads.COMMON_PARAMS,
    }


def make_xgboost_predictor(booster):
    booster.set_param("device", "cpu")
    booster.feature_names = None
    return lambda test: booster.inplace_predict(test.x.T, predict_type="margin"), ""


def run_xgboost_gpu(client, data_path, is_ranking, rounds):
    x, label, query = libraries.read_to_gpu(data_path)
    data = xgboost.QuantileDMatrix(x, label, qid=query)
    options = {"device": "cuda", **get_xgboost_params(is_ranking)}
    return make_xgboost_predictor(xgboost.train(options, data, rounds))


def read_frames(client, data_path):
    frame = client.persist(dd.read_parquet(data_path))
    distributed.wait(frame)
    return frame, frame[[name for name in frame.columns if name.startswith("f")]]


def run_xgboost_dask(client, data_path, is_ranking, rounds):
    from xgboost import dask as dxgb

    frame, x = read_frames(client, data_path)
    config = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
    options = {"n_estimators": rounds, "coll_cfg": config, **get_xgboost_params(is_ranking)}
    if is_ranking:
        model = dxgb.DaskXGBRanker(allow_group_split=True, **options)
        model.fit(x, frame["label"], qid=frame["query"])
    else:
        model = dxgb.DaskXGBClassifier(**options).fit(x, frame["label"])
    return make_xgboost_predictor(model.get_booster())


def run_lightgbm_dask(client, data_path, is_ranking, rounds):
    import lightgbm

    frame, x = read_frames(client, data_path)
    options = {**workloads.COMMON_PARAMS, "max_bin": 255, "num_leaves": 256, "verbose": -1}
    estimator_class = lightgbm.DaskLGBMRanker if is_ranking else lightgbm.DaskLGBMClassifier
    model, extra = estimator_class(client=client, n_estimators=rounds, **options), {}
    if is_ranking:
        sizes = frame["query"].map_partitions(lambda q: q.groupby(q).size(), meta=("query", int))
        extra["group"] = sizes
    booster = model.fit(x, frame["label"], **extra).booster_
    return lambda test: booster.predict(test.x.T, raw_score=True), ""


def compare_libraries(client, shape, rounds, runs, xp):
    name, _, task = shape.partition(":")
    (rows, features), is_ranking = workloads.parse_shape(name), task == "rank"
    test, times = workloads.make_workload(100_000, features, task, 1, xp), []
    with tempfile.TemporaryDirectory() as directory:
        sample_path = test.write_parquet(Path(directory, "sample"), FILE_COUNT)
        data_path = Path(directory, "data")
        workloads.make_workload(rows, features, task, 0, xp).write_parquet(data_path, FILE_COUNT)
        for library, run in runs.items():
            run(client, data_path if library == "tallyboost" else sample_path, is_ranking, 3)
            start_time = time.perf_counter()
            predict, detail = run(client, data_path, is_ranking, rounds)
            times.append(time.perf_counter() - start_time)
            quality = test.compute_metric(predict(test))
            print(f"{shape}: {library} {times[-1]:.2f} s ({quality:.4f}) {detail}", flush=True)
    print(f"{shape}: {min(times[1:]) / times[0]:.2f}x the faster peer", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="+", help="a name or ROWSxFEATURES, with :rank for ranking")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    peers, xp = {"lightgbm.dask": run_lightgbm_dask, "xgboost.dask": run_xgboost_dask}, np
    if options.gpus:
        import cupy as xp

        peers = {"xgboost": run_xgboost_gpu}
    with open_local_client(options.workers, options.gpus) as client:
        client.on_gpus = bool(options.gpus)
        for shape in options.shapes:
            compare_libraries(
                client, shape, options.rounds, {"tallyboost": run_tallyboost, **peers}, xp
            )


if __name__ == "__main__":
    main()
