"""Times an out-of-core round against XGBoost's ExtMemQuantileDMatrix, at equal peak memory.

    python benchmarks/out_of_core.py --device cuda 16000000x512
    python benchmarks/out_of_core.py --device cpu 4000000x256

Each library runs in a separate process. XGBoost runs first, and on a GPU its training peak becomes
tallyboost's budget. On a CPU the budget is a quarter of the binned data, and a thread evicts both
libraries' files from the page cache. A tile of synthetic rows is repeated to reach the row count.
"""

import argparse
import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import memory
import numpy as np
import psutil
import workloads

TILE_ROWS = 500_000
BATCH_ROWS = 125_000


class ResourceMeter:
    """Measures memory and disk reads from the end of the first round to the end of the last."""

    def __init__(self, device, directory):
        self.device, self.directory, self.round_ends = device, directory, []
        self.training_peak = self.overall_peak = 0
        self.initial_bytes = memory.get_used_bytes(device)
        threading.Thread(target=self.poll_memory, daemon=True).start()

    def poll_memory(self):
        while True:
            used = memory.get_used_bytes(self.device) - self.initial_bytes
            self.overall_peak = max(self.overall_peak, used)
            self.training_peak = max(self.training_peak, used) * bool(self.round_ends)
            if self.device == "cpu" and self.round_ends:
                self.evict_files()
            time.sleep(0.02)

    def evict_files(self):
        unlinked = [
            p for p in Path("/proc/self/fd").iterdir() if self.directory in os.path.realpath(p)
        ]
        for path in [*unlinked, *Path(self.directory).iterdir()]:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def record_round(self):
        if not self.round_ends and self.device == "cpu":
            os.sync()  # dirty pages cannot be evicted
            self.evict_files()
        self.round_ends.append((time.perf_counter(), psutil.Process().io_counters().read_bytes))

    def get_result(self):
        ends = self.round_ends
        seconds, read_bytes = np.subtract(ends[-1], ends[0]) / (len(ends) - 1)
        peaks = {"training_peak": self.training_peak, "overall_peak": self.overall_peak}
        return {"seconds": seconds, "read_bytes": read_bytes, **peaks}


def make_data(options):
    xp = np if options.device == "cpu" else __import__("cupy")
    rows, features = workloads.parse_shape(options.shape)
    tile, test = (workloads.make_workload(n, features, "", n, xp) for n in (TILE_ROWS, 100_000))
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()
    return tile, test, rows // TILE_ROWS


def run_xgboost(options, directory):
    import xgboost

    tile, test, tile_count = make_data(options)
    x, on_gpu, to_device = np.ascontiguousarray(tile.x.T), options.device == "cuda", np.asarray
    if on_gpu:
        import cupy

        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
        xgboost.set_config(use_cuda_async_pool=True)
        to_device = cupy.asarray
    meter = ResourceMeter(options.device, directory)

    class BatchIterator(xgboost.DataIter):
        def reset(self):
            self.starts = iter([*range(0, TILE_ROWS, BATCH_ROWS)] * tile_count)

        def next(self, input_data):
            if (start := next(self.starts, None)) is not None:
                rows = slice(start, start + BATCH_ROWS)
                input_data(data=to_device(x[rows]), label=to_device(tile.label[rows]))
            return start is not None

    class RoundCallback(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            meter.record_round()

    page_options = {"min_cache_page_bytes": options.page_bytes} if on_gpu else {}
    batches = BatchIterator(cache_prefix=f"{directory}/cache", on_host=on_gpu, **page_options)
    batches.reset()
    data = xgboost.ExtMemQuantileDMatrix(
        batches, cache_host_ratio=options.host_ratio if on_gpu else None
    )
    params = {"objective": "binary:logistic", "device": options.device, **workloads.COMMON_PARAMS}
    booster = xgboost.train(params, data, options.rounds + 1, callbacks=[RoundCallback()])
    result = meter.get_result()
    booster.set_param("device", "cpu")
    margins = booster.inplace_predict(test.x.T, predict_type="margin")
    return result | {"loss": test.compute_metric(margins)}


def run_tallyboost(options, directory, budget):
    import tallyboost as tb

    tile, test, tile_count = make_data(options)
    table, on_gpu = tile.to_table(), options.device == "cuda"
    params = {"device": options.device, "spill_directory": directory, **workloads.COMMON_PARAMS}
    name = "gpu_memory" if on_gpu else "host_memory"
    tb.train(table, "label", n_estimators=1, **params, **{name: "400MB"})  # loads the kernels
    meter = ResourceMeter(options.device, directory)
    # A GPU reports its last two rounds together, so it trains one extra round.
    model = tb.train(
        [table] * tile_count,
        "label",
        n_estimators=options.rounds + 1 + on_gpu,
        callbacks=lambda progress: (
            meter.record_round() if progress.round <= options.rounds + 1 else None
        ),
        **params | {name: budget},
    )
    streamed_bytes = model.report["bytes_streamed"] / len(model.ensemble.trees)
    result = meter.get_result() | {
        "streamed_bytes": streamed_bytes,
        "phases": model.report["seconds"],
    }
    del model.ensemble.trees[options.rounds + 1 :]
    return result | {"loss": test.compute_metric(model.predict(test.to_table(), "margin"))}


def measure_bandwidth(device, directory):
    """Return the bytes per second from pinned memory to the GPU, or of uncached disk reads."""
    size = 1 << 30
    if device == "cuda":
        import cupy
        import cupyx

        source, target = cupyx.zeros_pinned(size, np.uint8), cupy.zeros(size, np.uint8)
        target.set(source)
        cupy.cuda.Device().synchronize()
        start_time = time.perf_counter()
        target.set(source)
        cupy.cuda.Device().synchronize()
        return size / (time.perf_counter() - start_time)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        buffer = bytearray(os.urandom(1 << 23))
        for _ in range(size // len(buffer)):
            file.write(buffer)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        start_time = time.perf_counter()
        while file.readinto(buffer):
            pass
        return size / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", help="ROWSxFEATURES")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--host-ratio", type=float, default=0.96, help="of XGBoost's GPU cache")
    parser.add_argument("--page-bytes", type=int, default=120 << 20, help="XGBoost's GPU page size")
    options = parser.parse_args()
    bins = int(np.prod(workloads.parse_shape(options.shape)))
    with tempfile.TemporaryDirectory() as directory:
        bandwidth = memory.run_in_subprocess(measure_bandwidth, options.device, directory)
        print(f"{bins / 1e9:.2f} GB of bins; bandwidth {bandwidth / 1e9:.1f} GB/s", flush=True)
        xgboost_result = memory.run_in_subprocess(run_xgboost, options, directory)
        print_result("xgboost", xgboost_result, bandwidth)
        budget = xgboost_result["training_peak"] if options.device == "cuda" else bins // 4
        tallyboost_result = memory.run_in_subprocess(run_tallyboost, options, directory, budget)
        print_result("tallyboost", tallyboost_result, bandwidth)
    speedup = xgboost_result["seconds"] / tallyboost_result["seconds"]
    print(f"{speedup:.2f}x; tallyboost's phases: {tallyboost_result['phases']}")


def print_result(name, result, bandwidth):
    seconds = result["seconds"]
    line = f"{name}: {seconds:.3f} s per round, log loss {result['loss']:.4f}, "
    line += f"peak {result['training_peak'] / 1e9:.2f} GB in training "
    line += f"and {result['overall_peak'] / 1e9:.2f} GB overall"
    if nbytes := result["read_bytes"] or result.get("streamed_bytes"):
        line += f", {nbytes / 1e9:.2f} GB per tree, {nbytes / seconds / bandwidth:.0%} of bandwidth"
    print(line, flush=True)


if __name__ == "__main__":
    main()
