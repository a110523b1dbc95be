"""Times prediction and SHAP against XGBoost, which loads the same trees from an export.

python benchmarks/prediction.py --device cpu --shapes small higgs mslr epsilon --scale 0.1
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
import xgboost

import tallyboost as tb

MAX_TRAINING_VALUES = 30_000_000


def time_function(function, synchronize, repeats, clock):
    """Return the median seconds of `repeats` calls after a warm-up, and the result on the host."""
    result, seconds = function(), []
    for _ in range(repeats):
        synchronize()
        start_time = clock()
        result = function()
        synchronize()
        seconds.append(clock() - start_time)
    return statistics.median(seconds), result if isinstance(result, np.ndarray) else result.get()


def compare_libraries(shape, options):
    xp, synchronize = np, lambda: None
    if options.device == "cuda":
        import cupy

        xp, synchronize = cupy, cupy.cuda.runtime.deviceSynchronize
    rows, features = workloads.parse_shape(shape)
    rows = int(rows * options.scale)
    training_rows = min(rows, 1_000_000, MAX_TRAINING_VALUES // features)
    workload = workloads.make_workload(training_rows, features, "", 0, xp)
    params = workloads.COMMON_PARAMS | {"n_estimators": options.trees, "device": options.device}
    if options.leaves:
        params |= {"max_depth": 0, "max_leaves": options.leaves, "grow_policy": "lossguide"}
    model = tb.train(workload.to_table(), "label", **params)
    with tempfile.TemporaryDirectory() as directory:
        model.export(path := Path(directory) / "model.json")
        peer, cpu_peer = (xgboost.Booster(model_file=path) for _ in range(2))
    peer.set_param({"device": options.device})
    cpu_peer.set_param({"nthread": 1})  # its fastest setting for one row
    x = xp.random.default_rng(1).standard_normal((rows, features), dtype=np.float32)
    shap_rows, row = x[: options.shap_rows], np.ascontiguousarray(workload.x[:, :1].T)
    matrix = xgboost.DMatrix(shap_rows, feature_names=model.features)
    row_dict = dict(zip(model.features, row[0].tolist(), strict=True))

    def predict_peer_row():
        return cpu_peer.inplace_predict(row)

    def predict_shap(booster, data):
        return booster.predict(data, pred_contribs=True, validate_features=False)

    cases = {
        f"{rows} rows": (5, lambda: model.predict(x), lambda: peer.inplace_predict(x)),
        "one row, CPU": (500, lambda: model.predict(row), predict_peer_row),
        "one dict, CPU": (500, lambda: model.predict(row_dict), predict_peer_row),
        f"SHAP, {len(shap_rows)} rows": (
            3,
            lambda: model.predict(shap_rows, "contributions"),
            lambda: predict_shap(peer, matrix),
        ),
        "SHAP, one row, CPU": (
            20,
            lambda: model.predict(row, "contributions"),
            lambda: predict_shap(cpu_peer, xgboost.DMatrix(row)),
        ),
    }
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name, (repeats, *functions) in cases.items():
        results = (time_function(function, synchronize, repeats, clock) for function in functions)
        (seconds, actual), (peer_seconds, expected) = results
        cells = f"{seconds * 1e3:.3f} | {peer_seconds * 1e3:.3f} | {peer_seconds / seconds:.2f}"
        print(f"| {shape} | {name} | {cells} | {np.abs(actual - expected).max():.1e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="+", default=["small", "higgs", "mslr", "epsilon"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each shape's rows")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--leaves", type=int, help="grow leaf-wise, instead of to depth 8")
    parser.add_argument("--shap-rows", type=int, default=2000)
    parser.add_argument("--cpu-time", action="store_true", help="time with the CPU clock")
    options = parser.parse_args()
    print("| Shape | Task | tallyboost, ms | XGBoost, ms | Speedup | Maximum difference |")
    print("|---|---|---|---|---|---|")
    for shape in options.shapes:
        compare_libraries(shape, options)


if __name__ == "__main__":
    main()
