"""Times 100 rounds of NDCG gradient computation against XGBoost.

    python benchmarks/rank_gradients.py --device cuda

Neither library computes gradients without growing trees. Each therefore grows small trees with
rank:ndcg and with squared error, and the difference in time is attributed to ranking gradients.
"""

import argparse
import time

import numpy as np
import workloads
import xgboost

import tallyboost as tb

SIZES = (3_600_000, 10_000), (11_300_000, 95_000)  # rows, queries
FEATURE_COUNT, ROUND_COUNT = 8, 100
PARAMS = workloads.COMMON_PARAMS | {"max_depth": 4}


def time_tallyboost(data, objective, device):
    params = PARAMS | {"n_estimators": ROUND_COUNT, "device": device}
    model = tb.train(data.to_table(), "label", group="query", objective=objective, **params)
    return model.report["seconds"]["train"]


def time_xgboost(data, objective, device):
    x = data.x.T
    if device == "cuda":
        import cupy

        x = cupy.ascontiguousarray(cupy.asarray(data.x).T)
    matrix = xgboost.QuantileDMatrix(x, data.label, qid=data.query_ids)
    params = PARAMS | {"objective": objective, "device": device}
    start_time = time.perf_counter()
    xgboost.train(params, matrix, ROUND_COUNT)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies rows and queries")
    options = parser.parse_args()
    print("| Rows | Queries | tallyboost | XGBoost | Ratio |\n" + "|---" * 5 + "|")
    for size in SIZES:
        rows, queries = (int(count * options.scale) for count in size)
        data = workloads.make_workload(rows, FEATURE_COUNT, "rank", 0)
        ends = np.cumsum(np.random.default_rng(0).lognormal(0, 0.7, queries))
        data.query_ids = np.searchsorted(ends, np.arange(rows) * ends[-1] / rows).astype(np.int32)
        seconds = []
        for run in (time_tallyboost, time_xgboost):
            ranking, regression = (
                min(run(data, objective, options.device) for _ in range(2))
                for objective in ("rank:ndcg", "reg:squarederror")
            )
            seconds.append(ranking - regression)
        times = " | ".join(f"{elapsed:.3f} s" for elapsed in seconds)
        print(f"| {rows:,} | {queries:,} | {times} | {seconds[1] / seconds[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
