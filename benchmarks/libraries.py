"""Runs a case with each library. In-memory inputs are loaded before the timer starts."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from cases import BenchmarkCase

XGBOOST_SCRIPT = """
import pandas, xgboost
x = pandas.read_parquet({!r})
y = x.pop("label")
xgboost.train({!r}, xgboost.QuantileDMatrix(x, y), {}).save_model({!r})
"""
LIGHTGBM_SCRIPT = """
import lightgbm, pandas
x = pandas.read_parquet({!r})
y = x.pop("label")
lightgbm.train({!r}, lightgbm.Dataset(x, y), {}).save_model({!r})
"""


@dataclass
class BenchmarkResult:
    total_seconds: float
    training_seconds: float | None  # in boosting rounds, if the input mode can measure it
    predict_margins: Callable[[], np.ndarray]  # of the test rows


def _read_to_pandas(case: BenchmarkCase, path, reference: pd.DataFrame | None = None) -> tuple:
    """Return (features, labels, query ids) for a peer, with the category codes of `reference`."""
    frame = pq.read_table(path, read_dictionary=case.categorical_features).to_pandas()
    for name in case.categorical_features:
        values = frame[name] if frame[name].dtype.kind != "f" else frame[name].astype("Int64")
        frame[name] = values.astype("category")
        if reference is not None:
            frame[name] = frame[name].cat.set_categories(reference[name].cat.categories)
    return _split_frame(frame)


def _split_frame(frame: pd.DataFrame) -> tuple:
    x = frame.drop(columns=["label", "query"], errors="ignore")
    return x, frame["label"], frame.get("query")


def _read_to_numpy(path) -> tuple:
    x, y, _ = _split_frame(pd.read_parquet(path))
    return np.ascontiguousarray(x), y.to_numpy()


def read_to_gpu(path) -> tuple:
    """Return (features, labels, query ids) of the Parquet files at `path`, as CuPy arrays."""
    import cupy

    table = pq.read_table(path)
    columns = {name: cupy.asarray(table[name].to_numpy()) for name in table.column_names}
    label, query = columns.pop("label"), columns.pop("query", None)
    return cupy.stack(list(columns.values()), axis=1).astype("f4", copy=False), label, query


def _time_estimator(case: BenchmarkCase, estimator, predict: Callable) -> BenchmarkResult:
    arrays, start_time = _read_to_numpy(case.train_path), time.perf_counter()
    estimator.fit(*arrays)
    seconds = time.perf_counter() - start_time
    return BenchmarkResult(seconds, None, lambda: predict(_read_to_numpy(case.test_path)[0]))


def _time_subprocess(*arguments) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def _time_script(
    case: BenchmarkCase, script: str, file_name: str, params: dict, predict: Callable
) -> BenchmarkResult:
    path = str(case.train_path.with_name(file_name))
    code = script.format(str(case.train_path), params, case.round_count, path)
    seconds = _time_subprocess("-c", code)
    return BenchmarkResult(
        seconds, None, lambda: predict(path, _read_to_pandas(case, case.test_path)[0])
    )


def run_tallyboost(case: BenchmarkCase, device: str) -> BenchmarkResult:
    """Time `case` with tallyboost on `device`."""
    import tallyboost as tb

    params = {"n_estimators": case.round_count, "device": device, **case.params}
    train_path, test_path = case.train_path, case.test_path
    if case.input_mode == "estimator":
        model = tb.BoostedClassifier(**params)
        return _time_estimator(case, model, lambda x: model.model_.predict(x, "margin"))
    if case.input_mode == "command":
        model_path = train_path.with_name("tallyboost.json")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in params.items()]
        flags += ["--label=label", f"--out={model_path}"]
        seconds = _time_subprocess("-m", "tallyboost", "train", train_path, *flags)
        return BenchmarkResult(
            seconds, None, lambda: tb.load(model_path).predict(test_path, "margin")
        )
    data = pd.read_parquet(train_path) if case.input_mode == "pandas" else train_path
    if case.input_mode == "resident":
        import cudf

        data = cudf.read_parquet(str(train_path))
    params["group"] = "query" if case.is_ranking else None
    params["categorical"] = case.categorical_features
    start_time = time.perf_counter()
    model = tb.train(data, "label", valid=test_path if case.has_validation else None, **params)
    seconds = time.perf_counter() - start_time, model.report["seconds"]["train"]
    return BenchmarkResult(*seconds, lambda: model.predict(test_path, "margin"))


def run_xgboost(case: BenchmarkCase, device: str) -> BenchmarkResult:
    """Time `case` with XGBoost on `device`."""
    import xgboost

    def predict(booster, x):
        booster.set_param("device", "cpu")
        return booster.inplace_predict(x, predict_type="margin", validate_features=False)

    def predict_from_file(path, x):
        return predict(xgboost.Booster(model_file=path), x)

    def build_matrix(arrays, **kwargs):
        x, y, query = arrays
        return xgboost.QuantileDMatrix(x, y, qid=query, enable_categorical=True, **kwargs)

    def read_arrays(path, reference=None):
        on_gpu = device == "cuda" and not case.categorical_features and case.input_mode != "pandas"
        return read_to_gpu(path) if on_gpu else _read_to_pandas(case, path, reference)

    params = {"device": device, **case.params}
    if case.input_mode == "estimator":
        model = xgboost.XGBClassifier(n_estimators=case.round_count, **params)
        return _time_estimator(case, model, lambda x: predict(model.get_booster(), x))
    if case.input_mode == "command":
        return _time_script(case, XGBOOST_SCRIPT, "xgboost.json", params, predict_from_file)
    arrays = None if case.input_mode == "parquet" else read_arrays(case.train_path)
    start_time = time.perf_counter()
    data, evals = build_matrix(arrays := arrays or read_arrays(case.train_path)), []
    if case.has_validation:
        evals = [(build_matrix(read_arrays(case.test_path, arrays[0]), ref=data), "valid")]
    binned_time = time.perf_counter()
    booster = xgboost.train(params, data, case.round_count, evals=evals, verbose_eval=False)
    end_time, reference = time.perf_counter(), arrays[0] if case.categorical_features else None
    return BenchmarkResult(
        end_time - start_time,
        end_time - binned_time,
        lambda: predict(booster, _read_to_pandas(case, case.test_path, reference)[0]),
    )


def run_lightgbm(case: BenchmarkCase, device: str) -> BenchmarkResult:
    """Time `case` with LightGBM on the CPU. `device` is ignored."""
    import lightgbm

    def predict_from_file(path, x):
        return lightgbm.Booster(model_file=path).predict(x, raw_score=True)

    def build_dataset(arrays, **kwargs):
        x, y, query = arrays
        sizes = None if query is None else np.bincount(query)
        return lightgbm.Dataset(x, y, group=sizes, params=params, **kwargs).construct()

    params = {**case.params, "verbose": -1, "max_bin": 255}  # 256 bins would need two bytes
    objectives = {"rank:ndcg": "lambdarank", "multi:softprob": "multiclass"}
    params["objective"] = objectives.get(params["objective"], "binary")
    params["num_leaves"] = params.pop("max_leaves", 1 << params["max_depth"])
    params["subsample_freq"] = int(params["subsample"] < 1)
    params |= {"min_child_weight": 1, "min_child_samples": 0, "min_data_in_bin": 1}
    params.pop("grow_policy", None)
    if case.input_mode == "estimator":
        model = lightgbm.LGBMClassifier(n_estimators=case.round_count, **params)
        return _time_estimator(case, model, lambda x: model.booster_.predict(x, raw_score=True))
    if case.input_mode == "command":
        return _time_script(case, LIGHTGBM_SCRIPT, "lightgbm.txt", params, predict_from_file)
    arrays = None if case.input_mode == "parquet" else _read_to_pandas(case, case.train_path)
    start_time = time.perf_counter()
    data, valid_sets = build_dataset(arrays := arrays or _read_to_pandas(case, case.train_path)), []
    if case.has_validation:
        valid_sets = [
            build_dataset(_read_to_pandas(case, case.test_path, arrays[0]), reference=data)
        ]
    binned_time = time.perf_counter()
    booster = lightgbm.train(params, data, case.round_count, valid_sets=valid_sets)
    end_time, reference = time.perf_counter(), arrays[0] if case.categorical_features else None
    return BenchmarkResult(
        end_time - start_time,
        end_time - binned_time,
        lambda: booster.predict(
            _read_to_pandas(case, case.test_path, reference)[0], raw_score=True
        ),
    )
