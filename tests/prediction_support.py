"""Models that together use every variant of the prediction kernels."""

import functools
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from support import make_full_table, make_table

import tallyboost as tb
from tallyboost.predictor.tree import TreePredictor

PREDICTION_CASES = ("narrow", "double", "wide", "deep", "sets", "mixed")


def make_case_table(case, row_count=3000):
    if case in ("sets", "mixed"):
        table = make_full_table(row_count, "multiclass", features=3).select(
            ["few", "f0", "many", "f1", "label"]
        )
        large_integers = 2**60 + table["label"].to_numpy() + np.arange(row_count) % 5
        return table.add_column(1, "big", [large_integers]) if case == "mixed" else table
    table = make_table(row_count, 300 if case == "wide" else 5, "regression", missing=0.15)
    if case == "double":
        return pa.table(
            {name: table[name].to_numpy().astype(float) / 3 for name in table.column_names}
        )
    return table


@functools.cache
def train_case_model(case):
    table = make_case_table(case)
    deep_params = {"max_depth": 0, "max_leaves": 300, "grow_policy": "lossguide"}
    params = deep_params if case == "deep" else {"max_depth": 4}
    params["objective"] = "multi:softprob" if case in ("sets", "mixed") else "reg:squarederror"
    return tb.train(table, "label", n_estimators=11, device="cpu", **params), table


def run_prediction_kernels(device):
    """Run each kernel on the CPU `device`, whose `launch_kernel` must record GPU launches."""
    gpu = SimpleNamespace(
        device_type="cuda", is_simt=True, xp=np, launch_kernel=device.launch_kernel
    )
    for case in ("narrow", "double", "wide", "mixed"):
        model, table = train_case_model(case)
        for output in ("margin", "leaf", "contributions"):
            model.predict(table[:9], output)
        gpu_predictor = TreePredictor(gpu, model.ensemble)
        dtypes = (
            [np.int64] if case == "mixed" else ["f8", "i8"] if case == "double" else ["f4", "i4"]
        )
        for dtype, result in zip(dtypes, (np.float32, np.int32), strict=False):
            gpu_predictor._traverser.traverse(np.zeros((9, 9), dtype), np.zeros((1, 9), result))
