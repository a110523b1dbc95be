"""A case is one job to run with every library: its data, its input mode and its parameters.

Its specification is a shape or the name of a real dataset, followed by colon-separated tokens:

    higgs   1000000x28:missing   mslr:rank:valid   small:pandas:max_depth=12:rounds=20   adult

A token is a task (see `workloads.make_workload`), an input mode, `leaves`, `valid` or NAME=NUMBER.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import workloads

MAX_TEST_VALUES, MAX_TEST_ROWS = 200_000_000, 100_000
# Parquet files, a pandas frame, a NumPy array for an estimator, data on the GPU, a new process.
INPUT_MODES = ("parquet", "pandas", "estimator", "resident", "command")
TASKS = ("rank", "categories", "strings", *workloads.CLASS_COUNTS, *workloads.FEATURE_TRANSFORMS)
LEAF_WISE_PARAMS = {"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}


@dataclass
class BenchmarkCase:
    train_path: Path
    test_path: Path
    test_workload: workloads.Workload  # for the labels and query ids
    input_mode: str
    has_validation: bool
    categorical_features: list[str]
    round_count: int
    params: dict  # with XGBoost's names

    @property
    def is_ranking(self) -> bool:
        return self.test_workload.query_ids is not None


def build_case(
    spec: str, directory: Path, rounds: int, real_root: Path | None, xp
) -> BenchmarkCase:
    """Write the data of the specification `spec` to `directory`, and return its case.

    `rounds` is the default round count, `real_root` the directory of real datasets, and `xp` the
    array module that generates synthetic data.
    """
    name, *tokens = spec.split(":")
    assignments = (token.split("=") for token in tokens if "=" in token)
    overrides = {key: json.loads(value) for key, value in assignments}
    for token in set(tokens) - {*INPUT_MODES, *TASKS, "leaves", "valid"}:
        assert "=" in token, f"unknown token {token}"
    train_path, test_path = directory / "train", directory / "test"
    if real_root and (real_root / name).is_dir():
        test_workload, categorical, params = _convert_real_dataset(
            real_root, name, train_path, test_path
        )
    else:
        rows, features = workloads.parse_shape(name)
        task = next(iter({*tokens} & {*TASKS}), "")
        file_count = overrides.pop("files", min(16, 1 + rows * features // 2_000_000))
        workloads.make_workload(rows, features, task, 0, xp).write_parquet(train_path, file_count)
        test_rows = min(MAX_TEST_ROWS, MAX_TEST_VALUES // features // 4)
        test_workload = workloads.make_workload(test_rows, features, task, 1, xp)
        test_workload.write_parquet(test_path, 1)
        categorical = [f"f{feature}" for feature in test_workload.categorical_indices]
        params = _get_objective_params(task == "rank", workloads.CLASS_COUNTS.get(task, 2))
    rounds = overrides.pop("rounds", rounds)
    params |= workloads.COMMON_PARAMS | (LEAF_WISE_PARAMS if "leaves" in tokens else {}) | overrides
    input_mode = next(iter({*tokens} & {*INPUT_MODES}), "parquet")
    data = train_path, test_path, test_workload
    return BenchmarkCase(*data, input_mode, "valid" in tokens, categorical, rounds, params)


def _get_objective_params(is_ranking: bool, class_count: int) -> dict:
    if class_count > 2 and not is_ranking:
        return {"objective": "multi:softprob", "num_class": class_count}
    return {"objective": "rank:ndcg" if is_ranking else "binary:logistic"}


def _convert_real_dataset(real_root: Path, name: str, train_path: Path, test_path: Path) -> tuple:
    """Convert a classification or ranking dataset from the directory layout of quality.py."""
    metadata = json.loads((real_root / "index.json").read_text())["datasets"][name]
    frames = [pd.read_parquet(real_root / name / f"{split}.parquet") for split in ("train", "test")]
    classes = np.unique(np.concatenate([frame["label"] for frame in frames]))
    for frame, directory in zip(frames, (train_path, test_path), strict=True):
        frame["label"] = np.searchsorted(classes, frame["label"]).astype(np.float32)
        if "qid" in frame:
            frame["query"] = pd.factorize(frame.pop("qid"))[0]
        directory.mkdir(parents=True)
        frame.to_parquet(directory / "part.parquet")
    table = pq.read_table(test_path)
    query_ids = table["query"].to_numpy() if "query" in table.column_names else None
    test_workload = workloads.Workload(np.empty((0, 0)), table["label"].to_numpy(), query_ids)
    params = _get_objective_params(query_ids is not None, len(classes))
    return test_workload, metadata["categorical"], params
