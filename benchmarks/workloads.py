"""Synthetic tables with the shapes of the public boosting benchmarks, and their metrics."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATASET_SHAPES = {  # rows, features
    "small": (100_000, 50),
    "higgs": (10_000_000, 28),
    "mslr": (3_600_000, 136),
    "epsilon": (400_000, 2000),
    "airline": (100_000_000, 13),
}
MAX_LABEL_TERMS = 40
COMMON_PARAMS = {"max_depth": 8, "learning_rate": 0.1, "max_bin": 256, "reg_lambda": 1.0}
COMMON_PARAMS |= {"subsample": 1.0, "colsample_bynode": 1.0}
CLASS_COUNTS = {"classes": 7, "letters": 26}
CARDINALITIES = (4, 12, 50, 200, 1000)  # cycled over the categorical features


@dataclass
class Workload:
    x: np.ndarray  # (features, rows)
    label: np.ndarray
    query_ids: np.ndarray | None
    categorical_indices: tuple[int, ...] = ()
    has_string_categories: bool = False  # whether `to_table` writes their categories as strings

    def to_table(self) -> pa.Table:
        columns = {f"f{index}": column for index, column in enumerate(self.x)}
        names = pa.array([f"level {index}" for index in range(max(CARDINALITIES))])
        for index in self.categorical_indices if self.has_string_categories else ():
            columns[f"f{index}"] = names.take(self.x[index].astype(np.int32))
        extra = {} if self.query_ids is None else {"query": self.query_ids}
        return pa.table({**columns, **extra, "label": self.label})

    def write_parquet(self, directory: Path, file_count: int) -> Path:
        """Write the table as `file_count` files in the new `directory`, and return that."""
        directory.mkdir(parents=True)
        table, size = self.to_table(), -(-len(self.label) // file_count)

        def write_file(index: int) -> None:
            path = directory / f"part-{index:04d}.parquet"
            rows = table.slice(index * size, size)
            pq.write_table(rows, path, use_dictionary=self.has_string_categories)

        with ThreadPoolExecutor() as pool:
            list(pool.map(write_file, range(file_count)))
        return directory

    def compute_metric(self, margins: np.ndarray) -> float:
        """Return the log loss of `margins` or, for ranking, their mean NDCG@10."""
        if margins.ndim == 2:
            label_margins = margins[np.arange(len(margins)), self.label.astype(int)]
            losses = np.logaddexp.reduce(margins, axis=1) - label_margins
            return float(losses.mean(dtype=np.float64))
        if self.query_ids is None:
            return float(np.logaddexp(0, margins * (1 - 2 * self.label)).mean(dtype=np.float64))
        return compute_mean_ndcg(self.label, margins, self.query_ids)


def compute_mean_ndcg(labels: np.ndarray, scores: np.ndarray, queries: np.ndarray) -> float:
    """Return the mean NDCG@10 of `scores`, over the `queries` that have a relevant row."""
    from sklearn.metrics import ndcg_score

    rows = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(queries)) + 1)
    usable = [part for part in rows if labels[part].any() and len(part) > 1]
    return float(np.mean([ndcg_score([2.0 ** labels[p] - 1], [scores[p]], k=10) for p in usable]))


def parse_shape(name: str) -> tuple[int, int]:
    """Return (rows, features) for `name`, a key of DATASET_SHAPES or ROWSxFEATURES."""
    rows, features = DATASET_SHAPES.get(name) or map(int, name.split("x"))
    return rows, features


def _encode_one_hot(x, rng, xp):
    """In each group of 20 features of `x`, set a row's maximum to 1 and the others to 0."""
    for group in (x[start : start + 20] for start in range(0, len(x), 20)):
        group[...] = group == group.max(axis=0)
    return x


FEATURE_TRANSFORMS = {
    "missing": lambda x, rng, xp: xp.where(rng.random(x.shape, np.float32) < 0.5, np.nan, x),
    "onehot": _encode_one_hot,
    "coarse": lambda x, rng, xp: xp.rint(x.clip(-2, 2)),  # five values
    "skewed": lambda x, rng, xp: xp.expm1(4 * xp.maximum(x - 1.28, 0)),  # 90% are 0
}


def make_workload(rows: int, features: int, task: str, seed: int, xp=np) -> Workload:
    """Generate `rows` by `features` normal values from `seed`, with the array module `xp`.

    The label depends on up to 40 terms of four functional forms. It is binary unless `task` is
    "rank" or in CLASS_COUNTS. With "categories" or "strings", every second feature is discretized
    into shuffled category codes. `task` may also be a key of FEATURE_TRANSFORMS.
    """
    rng = xp.random.default_rng(seed)
    x = rng.standard_normal((features, rows), dtype=np.float32)
    score, variance = rng.standard_normal(rows, dtype=np.float32), 1.0
    for term in range(min(features, MAX_LABEL_TERMS)):
        first, second = x[7 * term % features], x[(11 * term + 3) % features]
        if term % 2:
            effect = second * (first if term % 4 == 1 else first > 0.5)
        else:
            effect = xp.sin(2 * first) if term % 4 else first
        score += effect / np.float32((1 + term) ** 0.5)
        variance += 0.7 / (1 + term)
    categorical = tuple(range(0, features, 2)) if task in ("categories", "strings") else ()
    for feature, cardinality in zip(categorical, itertools.cycle(CARDINALITIES)):
        codes = xp.asarray(np.random.default_rng(feature).permutation(cardinality), np.float32)
        buckets = ((x[feature] / 6 + 0.5) * cardinality).clip(0, cardinality - 1)
        x[feature] = codes[buckets.astype(np.int32)]
    x = FEATURE_TRANSFORMS[task](x, rng, xp) if task in FEATURE_TRANSFORMS else x
    x, score = (array if xp is np else array.get() for array in (x, score))
    if task in CLASS_COUNTS:
        thresholds = np.linspace(-1.2, 1.2, CLASS_COUNTS[task] - 1) * variance**0.5
        return Workload(x, np.digitize(score, thresholds).astype(np.float32), None)
    if task != "rank":
        return Workload(x, (score > 0).astype(np.float32), None, categorical, task == "strings")
    # Queries average 120 rows, and the label distribution approximates that of MSLR-WEB30K.
    sizes = np.random.default_rng(seed).lognormal(4.55, 0.7, rows // 50 + 9).astype(int) + 2
    query = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[:rows]
    relevance = np.digitize(score / variance**0.5, [0.03, 1.0, 1.95, 2.4])
    return Workload(x, relevance.astype(np.float32), query)
