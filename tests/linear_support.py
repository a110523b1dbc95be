"""Data and references for the linear learner's tests."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from support import make_full_table

import tallyboost as tb
from tallyboost.engine.events import Event

SPARSE_COLUMNS = ("indices", "values")
ROLE_PARAMS = {"weight": "weight", "exclude": ["qid", "slot", "shift"], "sparse": SPARSE_COLUMNS}
# Each uses a different combination of collective operations.
DISTRIBUTED_CASES = [
    ("binary", {"partitions": 2, "optimizer": "adam"}),
    ("multiclass", {"objective": "multi:softprob", "l1": 1, "partitions": 7, "hash_bits": 8}),
    ("regression", {"combine": "sound", "offset": "shift"}),
    ("binary", {"epochs": 9}),  # includes L-BFGS epochs
]
# The rank that is lost, and its fault point.
FAULT_POINTS = [(1, (Event.ROWS_SHUFFLED, 1)), (0, (Event.ROUND_SCORED, 3))]


def train_linear(data, **params):
    return tb.train(data, "label", **{"learner": "linear", "device": "cpu", **params})


def make_mixed_table(row_count, task="binary", seed=0):
    """`make_full_table` with a column of wide integers and sparse rows, some of them empty."""
    table, rng = make_full_table(row_count, task, seed, features=5), np.random.default_rng(seed + 2)
    offsets = np.append(0, np.cumsum(rng.integers(0, 7, row_count))).astype(np.int32)
    indices = (rng.zipf(1.3, offsets[-1]) % 5000).astype(np.int32)
    values = rng.lognormal(size=offsets[-1]).astype(np.float32) * np.where(indices == 1, 100, 1)
    table = table.append_column("indices", pa.ListArray.from_arrays(offsets, indices))
    table = table.append_column("values", pa.ListArray.from_arrays(offsets, values))
    return table.append_column("count", [10**12 + rng.integers(0, 100, row_count)])


def make_design_matrices(train, test):
    """Encode `train` and `test` with scikit-learn's transformers."""
    import scipy.sparse
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import MissingIndicator, SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    if "indices" in train.column_names:
        width = 1 + max(pc.max(pc.list_flatten(t["indices"])).as_py() for t in (train, test))

        def to_csr_matrix(table):
            indices, values = (table[name].combine_chunks() for name in SPARSE_COLUMNS)
            arrays = (a.to_numpy() for a in (values.flatten(), indices.flatten(), indices.offsets))
            return scipy.sparse.csr_matrix(tuple(arrays), (len(table), width), dtype=float)

        return to_csr_matrix(train), to_csr_matrix(test)
    numeric_columns = make_column_selector(dtype_include="number")
    transformer = make_column_transformer(
        (make_pipeline(StandardScaler(), SimpleImputer()), numeric_columns),
        (MissingIndicator(error_on_new=False), numeric_columns),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        sparse_threshold=0,
    )
    frames = [table.drop_columns("label").to_pandas() for table in (train, test)]
    return transformer.fit_transform(frames[0]).astype(float), transformer.transform(
        frames[1]
    ).astype(float)


def run_linear_kernels(device):
    """Run every kernel of the linear learner, in each of its variants."""
    with tempfile.TemporaryDirectory() as directory:
        for task, params in [
            ("binary", {"checkpoint": directory, "combine": "average"}),
            ("binary", {"objective": "binary:hinge"}),
            ("multiclass", {"objective": "multi:softprob", "combine": "sound"}),
            ("regression", {"combine": "sound", "offset": "shift"}),
        ]:
            table = make_mixed_table(600, task)
            train_linear(table, epochs=2, device=device.device_type, **ROLE_PARAMS, **params)
