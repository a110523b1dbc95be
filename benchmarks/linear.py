"""Times linear learners from Parquet files to within 1% of L-BFGS's held-out loss.

Each learner runs the minimum number of epochs or iterations that reaches the target, determined by
untimed runs. `fit` excludes reading and scaling. Vowpal Wabbit reads a prebuilt binary cache, and
is run at several learning rates.
"""

import argparse
import functools
import gc
import itertools
import os
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import tallyboost as tb
from tallyboost.cli.local_cluster import LOOPBACK_OPTIONS

ROW_COUNTS = {"dense": 10_000_000, "sparse": 5_000_000}
FEATURE_COUNT, NONZEROS, INDEX_BITS, FILE_COUNT, TEST_ROWS = 100, 40, 20, 16, 200_000
ITERATION_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64, 80, 100)
SPARSE_COLUMNS = ("indices", "values")
CONVERGED_ITERATIONS = {"dense": 40, "sparse": 300}  # of L-BFGS


def make_table(case: str, rows: int, seed: int) -> pa.Table:
    """Generate correlated columns of mixed scales or, if `case` is sparse, Zipfian indices."""
    model_rng, row_rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    if case == "dense":
        x = row_rng.standard_normal((FEATURE_COUNT, rows), np.float32)
        loadings = model_rng.normal(0, 0.3, (FEATURE_COUNT, 8)).astype("f4")
        x += loadings @ row_rng.standard_normal((8, rows), "f4")
        margins = model_rng.normal(0, 0.15, FEATURE_COUNT).astype("f4") @ x
        x *= 10 ** model_rng.uniform(-1, 2, (FEATURE_COUNT, 1)).astype("f4")
        columns = {f"f{index}": column for index, column in enumerate(x)}
    else:
        ranks = (2 ** row_rng.uniform(3, INDEX_BITS, rows * NONZEROS)).astype(np.int32)
        indices = model_rng.permutation(1 << INDEX_BITS).astype(np.int32)[ranks]
        values = row_rng.uniform(0.1, 0.4, rows * NONZEROS).astype(np.float32)
        terms = model_rng.normal(0, 1.3, 1 << INDEX_BITS)[indices] * values
        margins, offsets = terms.reshape(rows, NONZEROS).sum(axis=1), np.arange(rows + 1) * NONZEROS
        lists = (pa.ListArray.from_arrays(offsets, part) for part in (indices, values))
        columns = dict(zip(SPARSE_COLUMNS, lists, strict=True))
    return pa.table({**columns, "label": (row_rng.logistic(size=rows) < margins).astype(np.int32)})


def to_matrix(table: pa.Table):
    if "indices" not in table.column_names:
        return np.array(table.drop_columns("label").to_pandas(), order="C")
    import scipy.sparse

    indices, values = (table[name].combine_chunks() for name in SPARSE_COLUMNS)
    parts = tuple(a.to_numpy() for a in (values.flatten(), indices.flatten(), indices.offsets))
    return scipy.sparse.csr_matrix(parts, (len(table), 1 << INDEX_BITS))


class LinearBenchmark:
    """Each `run_` method takes an iteration count, and returns (total s, fit s, test margins)."""

    def __init__(self, case: str, rows: int, directory: Path) -> None:
        rows -= rows % FILE_COUNT
        self.case, self.row_count, self.directory = case, rows, directory
        self.train_path = directory / "train"
        self.train_path.mkdir()

        def write_file(index: int) -> None:
            part = make_table(case, rows // FILE_COUNT, index + 1)
            pq.write_table(part, self.train_path / f"{index:02d}.parquet", use_dictionary=False)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(write_file, range(FILE_COUNT)))
        self.test = make_table(case, min(TEST_ROWS, rows), 0)

    def compute_loss(self, margins: np.ndarray) -> float:
        signs = 1 - 2 * self.test["label"].to_numpy()
        return float(np.logaddexp(0, margins * signs).mean(dtype=np.float64))

    def run_tallyboost(self, device: str, epochs: int) -> tuple:
        params = {"sparse": SPARSE_COLUMNS if self.case == "sparse" else None, "device": device}
        model = tb.train(
            self.train_path, "label", learner="linear", epochs=epochs, verbose=False, **params
        )
        seconds = model.report["seconds"]
        self.phase_summary = ", ".join(
            f"{phase} {elapsed:.3f}" for phase, elapsed in seconds.items()
        )
        return seconds["total"], seconds["train"], model.predict(self.test, "margin")

    @functools.cached_property
    def loaded_data(self) -> tuple:
        """(seconds to read and scale, training matrix, training labels, test matrix)."""
        from sklearn.preprocessing import StandardScaler

        test, start_time = to_matrix(self.test), time.perf_counter()
        if self.case == "sparse":
            table = pq.read_table(self.train_path)
            x, y = to_matrix(table), table["label"].to_numpy()
            return time.perf_counter() - start_time, x, y, test
        x, y = (
            np.empty((self.row_count, FEATURE_COUNT), np.float32),
            np.empty(self.row_count, np.int32),
        )
        parts, scaler = np.split(x, FILE_COUNT), StandardScaler(copy=False)
        paths = sorted(self.train_path.iterdir())
        for path, part, labels in zip(paths, parts, np.split(y, FILE_COUNT), strict=True):
            table = pq.ParquetFile(path).read()
            part[...], labels[...] = to_matrix(table), table["label"]
            scaler.partial_fit(part)
        for part in (*parts, test):
            scaler.transform(part)
        return time.perf_counter() - start_time, x, y, test

    def run_estimator(self, model) -> tuple:
        (load_seconds, x, y, test), start_time = self.loaded_data, time.perf_counter()
        model.fit(x, y)
        fit_seconds = time.perf_counter() - start_time
        return load_seconds + fit_seconds, fit_seconds, model.decision_function(test)

    def run_lbfgs(self, iterations: int) -> tuple:
        from sklearn.linear_model import LogisticRegression

        return self.run_estimator(LogisticRegression(max_iter=iterations, tol=1e-8))

    def run_sgd(self, params: dict, epochs: int) -> tuple:
        from sklearn.linear_model import SGDClassifier

        common = {"alpha": 1 / self.row_count, "tol": None, "random_state": 0, "shuffle": False}
        return self.run_estimator(SGDClassifier("log_loss", max_iter=epochs, **common, **params))

    def run_dask_ml(self, solver: str, iterations: int) -> tuple:
        import dask.array as da
        import sparse
        from dask_ml.linear_model import LogisticRegression
        from distributed import Client, LocalCluster

        gc.collect()  # frees the previous cluster's copy of the rows
        load_seconds, x, y, test = self.loaded_data
        cores = len(os.sched_getaffinity(0))
        cluster_options = {
            "n_workers": 1,
            "threads_per_worker": cores,
            "memory_limit": 0,
            **LOOPBACK_OPTIONS,
        }
        with (
            LocalCluster(processes=False, protocol="tcp", **cluster_options) as cluster,
            Client(cluster) as client,
        ):
            offsets = np.linspace(0, len(y), cores + 1).astype(int)
            convert = sparse.COO.from_scipy_sparse if self.case == "sparse" else np.asarray
            parts = [convert(x[start:stop]) for start, stop in itertools.pairwise(offsets)]
            scattered = zip(client.scatter(parts, hash=False), parts, strict=True)
            x = da.concatenate([da.from_delayed(f, p.shape, meta=p[:0, :0]) for f, p in scattered])
            y, start_time = da.from_array(y, x.chunks[:1]).persist(), time.perf_counter()
            # dask-ml cannot add an intercept to sparse rows, and these labels need none.
            params = {"fit_intercept": self.case == "dense", "solver_kwargs": {"normalize": False}}
            model = LogisticRegression(solver=solver, max_iter=iterations, tol=1e-8, **params)
            model.fit(x, y)
        fit_seconds = time.perf_counter() - start_time
        return (
            load_seconds + fit_seconds,
            fit_seconds,
            test @ model.coef_ + getattr(model, "intercept_", 0),
        )

    @functools.cached_property
    def cache_paths(self) -> list[str]:
        caches = [str(self.directory / name) for name in ("train.cache", "test.cache")]
        datasets = map(pq.read_table, sorted(self.train_path.iterdir())), [self.test]
        for cache, tables in zip(caches, datasets, strict=True):
            with (text_path := self.directory / "rows.txt").open("w") as file:
                for table in tables:
                    file.writelines(format_vowpal_wabbit_lines(table))
            call_vowpal_wabbit(
                "--noop", "-d", text_path, "--cache_file", cache, "-b", INDEX_BITS + 1
            )
            text_path.unlink()
        return caches

    def run_vowpal_wabbit(self, rate: float, passes: int) -> tuple:
        train, test = self.cache_paths
        model, scores = self.directory / "vw", self.directory / "scores"
        start_time, loss_options = time.perf_counter(), ("--loss_function", "logistic", "-l", rate)
        input_options = "--cache_file", train, "-b", INDEX_BITS + 1, "--passes", passes
        call_vowpal_wabbit(*input_options, "--holdout_off", *loss_options, "-f", model)
        seconds = time.perf_counter() - start_time
        call_vowpal_wabbit("-t", "-i", model, "--cache_file", test, "-p", scores)
        return seconds, seconds, np.loadtxt(scores)


def call_vowpal_wabbit(*arguments) -> None:
    import vowpalwabbit

    workspace = vowpalwabbit.Workspace(arg_list=["--quiet", *map(str, arguments)])
    if not workspace.parser_ran:
        workspace.run_parser()
    workspace.finish()


def format_vowpal_wabbit_lines(table: pa.Table) -> list[str]:
    if "indices" in table.column_names:
        indices, values = (table[name].combine_chunks() for name in SPARSE_COLUMNS)
        parts = (column.flatten().cast("string") for column in (indices, values))
        pairs = pa.ListArray.from_arrays(indices.offsets, pc.binary_join_element_wise(*parts, ":"))
        features = [pc.binary_join(pairs, " ")]
    else:
        columns = (column.cast("string") for column in table.drop_columns("label").columns)
        features = [pc.binary_join_element_wise(str(n), c, ":") for n, c in enumerate(columns)]
    labels = pc.if_else(pc.equal(table["label"], 1), "1 |", "-1 |")
    return pc.binary_join_element_wise(labels, *features, "\n", " ").to_pylist()


def time_to_target(
    benchmark: LinearBenchmark, name: str, run, target: float, timeout: float
) -> None:
    if name.startswith("tallyboost"):
        run(2)  # compiles the kernels
    for iterations in ITERATION_COUNTS:
        total_seconds, fit_seconds, margins = run(iterations)
        if (loss := benchmark.compute_loss(margins)) <= target or fit_seconds > timeout:
            break
    if loss <= target and fit_seconds < 8:  # longer runs have little variance
        total_seconds, fit_seconds = np.min([run(iterations)[:2] for _ in range(2)], axis=0)
    note = "" if loss <= target else "  missed the target"
    note += f"  ({benchmark.phase_summary})" if name.startswith("tallyboost") else ""
    cells = f"{iterations:6} {total_seconds:9.3f} {fit_seconds:9.3f} {loss:8.5f}"
    print(f"{name:28} {cells}{note}", flush=True)


def build_learners(benchmark: LinearBenchmark, gpu: bool) -> dict:
    partial, is_dense = functools.partial, benchmark.case == "dense"
    learners = {"tallyboost, CPU": partial(benchmark.run_tallyboost, "cpu")}
    if gpu:
        return learners | {"tallyboost, GPU": partial(benchmark.run_tallyboost, "cuda")}
    learners["scikit-learn L-BFGS"] = benchmark.run_lbfgs
    learners["scikit-learn SGD"] = partial(benchmark.run_sgd, {})
    for rate in (0.0001, 0.001) if is_dense else (0.3, 1):
        constant = {"learning_rate": "constant", "eta0": rate, "average": not is_dense}
        learners[f"scikit-learn SGD, rate {rate}"] = partial(benchmark.run_sgd, constant)
    for rate in (0.1, 0.5):
        learners[f"Vowpal Wabbit, rate {rate}"] = partial(benchmark.run_vowpal_wabbit, rate)
    for solver in ("lbfgs", "gradient_descent"):
        learners[f"dask-ml {solver}"] = partial(benchmark.run_dask_ml, solver)
    return learners


def compare_learners(case: str, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")  # convergence warnings: the iteration limit is deliberate
    with tempfile.TemporaryDirectory() as directory:
        benchmark = LinearBenchmark(case, int(ROW_COUNTS[case] * options.scale), Path(directory))
        best_loss = options.best or benchmark.compute_loss(
            benchmark.run_lbfgs(CONVERGED_ITERATIONS[case])[2]
        )
        print(f"\n{case}, {benchmark.row_count:,} rows. L-BFGS's test loss is {best_loss:.5f}.")
        print(f"{'':28} {'iters':>6} {'total s':>9} {'fit s':>9} {'loss':>8}")
        for name, run in build_learners(benchmark, options.gpu).items():
            if not re.search(options.learners, name):
                continue
            try:
                time_to_target(benchmark, name, run, 1.01 * best_loss, options.timeout)
            except Exception as error:  # for example, dask-glm's L-BFGS fails with SciPy 1.18
                if name.startswith("tallyboost"):
                    raise
                print(f"{name:28} failed: {error!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(ROW_COUNTS), default=list(ROW_COUNTS))
    parser.add_argument("--scale", type=float, default=1.0, help="a multiplier of the row counts")
    parser.add_argument("--gpu", action="store_true", help="run only tallyboost, on CPU and GPU")
    parser.add_argument("--timeout", type=float, default=30, help="maximum seconds for one fit")
    parser.add_argument("--best", type=float, help="L-BFGS's loss, from an earlier run")
    parser.add_argument("--learners", default="", help="a regex that selects learners by name")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # the peers retain gigabytes
        list(pool.map(compare_learners, options.cases, itertools.repeat(options)))


if __name__ == "__main__":
    main()
