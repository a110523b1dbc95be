"""`tallyboost demo`: trains a ranker from synthetic Parquet files on a local cluster."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.cli.local_cluster import count_gpus, open_local_client
from tallyboost.training import train

DEMO_FEATURE_COUNT = 12
DEMO_ROWS_PER_QUERY = 40


def write_ranking_data(directory: Path, file_count: int, seed: int) -> None:
    """Write `file_count` Parquet files of 500 queries, generated from `seed`, to a new `directory`.

    The relevance label, from 0 to 4, depends on the first four features.
    """
    directory.mkdir()
    rng, row_count = np.random.default_rng(seed), 500 * DEMO_ROWS_PER_QUERY
    for file_index in range(file_count):
        x = rng.standard_normal((DEMO_FEATURE_COUNT, row_count), np.float32)
        score = x[0] + x[1] * x[2] + np.sin(2 * x[3]) + 0.5 * rng.standard_normal(row_count)
        columns = {
            "query_id": (file_index * row_count + np.arange(row_count)) // DEMO_ROWS_PER_QUERY,
            "relevance": np.digitize(score, [0.5, 1.5, 2.5, 3.5]),
            **{f"signal_{index}": column for index, column in enumerate(x)},
        }
        pq.write_table(pa.table(columns), directory / f"part-{file_index}.parquet")


def run_demo() -> float:
    """Train a ranker on all GPUs, or else on two CPU workers, and return its held-out NDCG@10."""
    gpu_count = count_gpus()
    with tempfile.TemporaryDirectory() as path, open_local_client(workers=2, gpus=gpu_count):
        directory = Path(path)
        for seed, (split, file_count) in enumerate([("train", 4), ("valid", 1), ("test", 1)]):
            write_ranking_data(directory / split, file_count, seed)
        resources = f"{gpu_count} GPU worker(s)" if gpu_count else "2 CPU workers"
        print(f"Training on 2,000 synthetic queries with {resources}.")
        print("The first run compiles kernels, which takes up to a minute.", flush=True)
        model = train(
            directory / "train",
            label="relevance",
            group="query_id",
            valid=directory / "valid",
            n_estimators=100,
            early_stopping_rounds=20,
            verbose=True,
        )
        return model.evaluate(directory / "test")["ndcg@10"]
