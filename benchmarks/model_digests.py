"""Prints a digest of each model, prediction and metric in a seeded sweep of parameters.

    python benchmarks/model_digests.py --device cpu > before.txt

Equal output from two commits shows that a refactoring changed no result. Only the public API is
used, so the script also runs against an older checkout on PYTHONPATH.
"""

import argparse
import hashlib
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tallyboost as tb

ROW_COUNT = 12_000
NUMERIC = [f"x{index}" for index in range(12)] + ["count", "time", "flag"]
CATEGORICAL = ["town", "shop", "user"]
TREE_TASKS = [
    ("binary", {"eval_metric": ["auc", "aucpr", "logloss"]}),
    ("binary", {"negative_sampling_rate": 0.5, "scale_pos_weight": 2}),
    ("binary", {"sampling_method": "gradient_based", "subsample": 0.4}),
    ("real", {"monotone_constraints": {"x0": 1}}),
    ("real", {"objective": "reg:quantileerror", "quantile_alpha": 0.8}),
    ("large", {"objective": "reg:pseudohubererror", "offset": "offset"}),
    ("grade", {"objective": "count:poisson", "offset": "offset"}),
    ("grade", {"objective": "multi:softprob"}),
    ("grade", {"group": "query", "position": "position"}),
    ("grade", {"group": "query", "objective": "rank:pairwise", "lambdarank_pair_method": "mean"}),
]
TREE_VARIANTS = [
    {},
    {"max_depth": 9, "weight": "weight"},
    {"grow_policy": "lossguide", "max_leaves": 40},
    {"subsample": 0.6, "colsample_bytree": 0.7, "colsample_bynode": 0.7},
    {"max_bin": 512, "reg_alpha": 0.5, "gamma": 0.01},
    {"host_memory": "3MB", "interaction_constraints": [["x0", "x1"], ["x2", "town"]]},
]
LINEAR_TASKS = [
    ("binary", {}),
    ("real", {"offset": "offset"}),
    ("grade", {"objective": "multi:softprob"}),
    ("large", {}),
]
LINEAR_VARIANTS = [
    {"partitions": 4},
    {"partitions": 4, "sparse": ("indices", "values"), "weight": "weight", "l1": 0.1},
    {"partitions": 3, "combine": "sound", "host_memory": "4MB"},
]


def make_table(seed: int) -> pa.Table:
    random = np.random.RandomState(seed)
    x = random.normal(size=(12, ROW_COUNT)).astype(np.float32)
    town, shop, user = (random.randint(0, size, ROW_COUNT) for size in (6, 60, 900))
    real = x[0] + x[1] * x[2] + town % 3 / 2 + user % 5 / 4 + random.normal(size=ROW_COUNT)
    x[3, random.rand(ROW_COUNT) < 0.2] = np.nan
    offsets = np.arange(ROW_COUNT + 1, dtype=np.int32) * 3
    columns = {f"x{index}": values for index, values in enumerate(x)}
    columns |= {name: ids.astype(str) for name, ids in zip(CATEGORICAL, (town, shop, user))}  # noqa: B905
    return pa.table(
        {
            **columns,
            "count": random.poisson(2, ROW_COUNT),
            "time": random.randint(0, 10**9, ROW_COUNT).astype("datetime64[s]"),
            "flag": random.rand(ROW_COUNT) < 0.1,
            "indices": pa.ListArray.from_arrays(offsets, random.randint(0, 500, 3 * ROW_COUNT)),
            "values": pa.ListArray.from_arrays(offsets, random.rand(3 * ROW_COUNT)),
            "query": random.randint(0, 600, ROW_COUNT),
            "position": random.randint(0, 8, ROW_COUNT),
            "weight": random.randint(0, 4, ROW_COUNT) / 2,
            "offset": random.rand(ROW_COUNT) / 4,
            "real": real,
            "large": real + 1e9,
            "binary": real > 1,
            "grade": np.digitize(real, [0, 1.5, 3]),
        }
    )


def list_cases():
    """Each task with every other variant, and with or without categorical features."""
    for learner, tasks, variants, rounds in (
        ("trees", TREE_TASKS, TREE_VARIANTS, {"n_estimators": 5}),
        ("linear", LINEAR_TASKS, LINEAR_VARIANTS, {"epochs": 4}),
    ):
        for task_index, (label, task) in enumerate(tasks):
            for index, variant in enumerate(variants, task_index):
                if learner == "linear" or index % 2 == 0:
                    is_categorical = index % 3 or "interaction_constraints" in variant
                    features = NUMERIC + CATEGORICAL * bool(is_categorical)
                    options = {"learner": learner, "random_state": index, **task, **variant}
                    yield label, features, options | rounds


def compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def run_case(directory: Path, label: str, options: dict, device: str) -> str:
    data, valid, path = directory / "train", directory / "valid.parquet", directory / "model.json"
    options = {"valid": valid, "device": device, "verbose": False, **options}
    model = tb.train(data, label, **options)
    model.save(path)
    digests = [compute_digest(path.read_bytes())]
    tb.train(data, label, init_model=model, **options).save(path)
    digests.append(compute_digest(path.read_bytes()))
    scores = model.evaluate(valid, device=device)
    predictions = model.predict(valid, device=device)
    return " ".join([*digests, compute_digest(predictions.tobytes(), repr(scores).encode())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="text that a case's description must contain")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "init_model has no feature")
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).joinpath("train").mkdir()
        pq.write_table(make_table(0), directory / "valid.parquet")
        for seed in (1, 2):
            pq.write_table(make_table(seed), directory / "train" / f"{seed}.parquet", 5000)
        for label, features, options in list_cases():
            if arguments.only in (description := f"{label} {len(features)} {options}"):
                digests = run_case(
                    directory, label, options | {"features": features}, arguments.device
                )
                print(digests, description, flush=True)


if __name__ == "__main__":
    main()
