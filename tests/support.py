"""Data and clusters that several test modules share."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost.collective.communicator import Communicator
from tallyboost.engine.job import LocalTransport


def make_table(rows, features=6, task="binary", seed=0, missing=0.0, query_rows=20):
    """Columns f0, f1, ... and `label`; for ranking, also `qid` with contiguous queries."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((features, rows)).astype(np.float32)
    signal = x[0] + x[1 % features] * x[2 % features] + 0.5 * random.standard_normal(rows)
    x[random.random(x.shape) < missing] = np.nan
    columns = {f"f{index}": column for index, column in enumerate(x)}
    if task == "ranking":
        columns["qid"] = np.cumsum(random.random(rows) < 1 / query_rows)
    label = {"binary": (signal > 0).astype(int), "regression": signal}
    return pa.table({**columns, "label": label.get(task, np.digitize(signal, [0, 1, 2]))})


def to_feature_matrix(table):
    names = [name for name in table.column_names if name.startswith("f")]
    return np.column_stack([table[name].to_numpy() for name in names])


def write_parquet_files(table, directory, sizes=3, **options):
    """Write `sizes` equal files, or files of the given lengths and one of the rest."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    if isinstance(sizes, int):
        sizes = [len(table) // sizes] * (sizes - 1)
    offsets = [0, *np.cumsum(sizes), len(table)]
    for index in range(len(offsets) - 1):
        part = table.slice(offsets[index], offsets[index + 1] - offsets[index])
        pq.write_table(part, directory / f"part-{index:03d}.parquet", **options)
    return directory


def serialize_model(model):
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory) / "model.json")
        return (Path(directory) / "model.json").read_bytes()


def make_local_communicator(device):
    communicator = Communicator(LocalTransport(lambda message: False))
    communicator.device = device
    return communicator


@contextmanager
def start_cpu_cluster(workers, **options):
    from distributed import Client, LocalCluster

    from tallyboost.cli.local_cluster import LOOPBACK_OPTIONS

    options = {"threads_per_worker": 1, **LOOPBACK_OPTIONS, **options}
    with (
        LocalCluster(n_workers=workers, **options) as cluster,
        Client(cluster, set_as_default=False, security=options.get("security")) as client,
    ):
        yield client


def make_full_table(rows, task, seed=0, features=8):
    """`make_table` with weights, offsets, positions, and features of few and of many categories."""
    table = make_table(rows, features, "ranking", seed, missing=0.1)
    random, grade = np.random.default_rng(seed + 1), table["label"].to_numpy()
    labels = {
        "binary": np.where(grade > 0, "yes", "no"),
        "multiclass": grade + 1,
        "regression": grade + random.random(rows),
        "ranking": grade,
    }
    extra = {
        "label": labels[task],
        "few": pa.array((grade + random.integers(0, 9, rows)).astype(str), mask=grade == 3),
        "many": (100 * grade + random.integers(0, 900, rows)).astype(str),
        "weight": random.lognormal(size=rows),
        "shift": random.random(rows) / 10,
        "slot": np.arange(rows) % 7,
    }
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **extra})


def get_role_params(task):
    if task == "ranking":
        return {"weight": "weight", "offset": "shift", "group": "qid", "position": "slot"}
    objective = {"objective": "multi:softprob"} if task == "multiclass" else {}
    return {"weight": "weight", "offset": "shift", "exclude": ["qid", "slot"], **objective}
