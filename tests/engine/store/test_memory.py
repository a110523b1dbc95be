"""Memory stays within bounds, for any number of rows and of jobs."""

import gc
import os
import threading
from contextlib import contextmanager

import dask.dataframe as dd
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, start_cpu_cluster

import tallyboost as tb

FILE_ROWS, FEATURE_COUNT = 250_000, 192
FAST_PARAMS = {"n_estimators": 2, "device": "cpu"}


def write_linked_files(directory, file_count):
    """Create `file_count` hard links to one Parquet file in `directory`.

    Each has a distinct value of the partition column `copy`, since duplicate files are an error.
    """
    directory.mkdir()
    table = make_table(FILE_ROWS, FEATURE_COUNT)
    pq.write_table(table, directory / "_source", use_dictionary=False)
    for index in range(file_count):
        (partition := directory / f"copy={index}").mkdir()
        os.link(directory / "_source", partition / "rows.parquet")
    return directory


@contextmanager
def track_peak(measure):
    """Yield a list whose only element is the maximum of `measure()` so far."""
    peak, done = [0], threading.Event()

    def poll_peak():
        while not done.wait(0.01):
            peak[0] = max(peak[0], measure())

    thread = threading.Thread(target=poll_peak)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def train_on_small_workers(data, **options):
    """Return the report and the peak memory of two 600 MB workers, neither of which may pause."""
    with start_cpu_cluster(2, memory_limit="600MB") as client:
        pids = client.run(os.getpid)
        workers = list(map(psutil.Process, pids.values()))
        with track_peak(lambda: max(worker.memory_info().rss for worker in workers)) as peak:
            report = tb.train(data, "label", client=client, **FAST_PARAMS, **options).report
        assert client.run(os.getpid) == pids and not report["recoveries"]
        events = [event for address in pids for _, event in client.get_events(address)]
        assert not [event for event in events if event.get("status") == "paused"]
    print(f"peak {peak[0] / 1e6:.0f} MB", report)
    return report, peak[0]


@pytest.mark.slow
@pytest.mark.parametrize("is_dask_frame", [False, True])
def test_800_mb_on_two_600_mb_workers(tmp_path, is_dask_frame):
    data = tmp_path / "data"
    data.mkdir()
    for index in range(80):
        pq.write_table(make_table(50_000, 50, seed=index), data / f"{index:02d}.parquet")
    train_on_small_workers(
        dd.read_parquet(data) if is_dask_frame else data, valid=data / "00.parquet"
    )


@pytest.mark.slow
def test_scattered_queries_are_gathered_within_the_limit(tmp_path):
    table = make_table(500_000, 12, "ranking")
    (tmp_path / "data").mkdir()
    for index in range(16):
        ids = np.random.default_rng(index).integers(0, 200_000, len(table))
        pq.write_table(table.set_column(12, "qid", [ids]), tmp_path / f"data/{index:02d}.parquet")
    assert train_on_small_workers(tmp_path / "data", group="qid")[0]["queries"] == 200_000


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_peak_memory_is_constant_up_to_bins_of_four_times_the_limit(tmp_path):
    peaks = []
    for file_count in (10, 100):
        data = write_linked_files(tmp_path / str(file_count), file_count)
        report, peak = train_on_small_workers(data, exclude=["copy"])
        peaks.append(peak)
    assert sum(report["rows_per_worker"]) * FEATURE_COUNT >= 4 * 2 * 600e6
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("task", ["binary", "ranking"])
def test_gpu_stays_within_a_budget_of_a_tenth_of_the_bins(task):
    import cupy

    tile, budget = make_table(FILE_ROWS, FEATURE_COUNT, task, query_rows=100), 192_000_000
    tiles = [tile] * 40
    if task == "ranking":
        ids = [[tile["qid"].to_numpy() + index * FILE_ROWS] for index in range(40)]
        tiles = [tile.set_column(FEATURE_COUNT, "qid", column) for column in ids]
    options = {"n_estimators": 3, "device": "cuda", "group": "qid" if task == "ranking" else None}
    expected, gpu = serialize_model(tb.train(tiles, "label", **options)), cupy.cuda.Device()
    tb.train(tiles[:4], "label", gpu_memory=budget, **options)  # loads the kernels for streaming
    peaks = []
    for count, host in [(4, None), (40, None), (40, budget)]:
        free = gpu.mem_info[0]
        with track_peak(lambda: free - gpu.mem_info[0]) as peak:  # noqa: B023
            model = tb.train(tiles[:count], "label", gpu_memory=budget, host_memory=host, **options)
        print(f"peak {peak[0] / 1e6:.0f} MB", model.report, flush=True)
        assert (model.report["bytes_on_disk"] > 0) == bool(host)
        assert count < 40 or serialize_model(model) == expected
        peaks.append(peak[0])
    assert max(peaks) <= budget


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"n_estimators": 2}, {"gpu_memory": "60MB", "n_estimators": 2}, {"learner": "linear"}],
)
def test_fits_release_gpu_memory(options):
    """Requires exclusive use of the GPU."""
    import cupy

    def run_fits():
        model = tb.train(table, "label", valid=table, device="cuda", **options)
        model.evaluate(table, device="cuda")
        with pytest.raises(ZeroDivisionError):
            tb.train(table, "label", device="cuda", callbacks=lambda state: 1 / 0, **options)

    table, free = make_table(1_000_000, 28), []
    for _ in range(4):
        run_fits()
        gc.collect()  # the failure's traceback
        tb.train(table[:100], "label", device="cuda", **options)
        free.append(cupy.cuda.Device().mem_info[0])
    assert free[1] - free[-1] < 4 << 20


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_300_fits_leak_no_memory_descriptors_or_threads(clusters, workers):
    def measure_usage():
        gc.collect()
        return np.array(
            [
                psutil.Process().memory_info().rss,
                psutil.Process().num_fds(),
                threading.active_count(),
            ]
        )

    def run_fits(count):
        for index in range(count):
            tb.train(table, "label", client=client, host_memory=[None, "1MB"][index % 2], **options)
        return np.max(
            [measure_usage(), *(client.run(measure_usage).values() if client else ())], axis=0
        )

    table, client = make_table(20_000), clusters(workers) if workers else None
    options = {"n_estimators": 1, "max_depth": 3, "device": "cpu"}
    before = run_fits(20)
    assert (run_fits(300) - before < (30e6, 5, 5)).all()
