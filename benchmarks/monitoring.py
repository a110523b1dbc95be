"""Times a round on a one-worker cluster, unmonitored and with a Bokeh client on the page.

    python benchmarks/monitoring.py --device cuda higgs
    python benchmarks/monitoring.py --device cpu small --rounds 100

Monitored and unmonitored runs alternate. The viewer is a separate process that applies each update.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

import dask
import numpy as np
import workloads

VALIDATION_ROWS = 100_000


def run_viewer(url, attached, updates):
    from bokeh.client import pull_session

    def count_update(event):
        updates.value += getattr(getattr(event, "model", None), "name", None) == "curve"

    session = pull_session(url=url)
    session.document.on_change(count_update)
    attached.set()
    session._loop_until_closed()  # Bokeh has no public way for a Python client to keep receiving


@contextmanager
def attach_viewer(url):
    """Attach a Bokeh client to `url`, and yield a shared counter of its curve updates."""
    context = multiprocessing.get_context("spawn")
    attached, updates = context.Event(), context.Value("i", 0)
    process = context.Process(target=run_viewer, args=(url, attached, updates))
    process.start()
    try:
        if not attached.wait(60):
            raise SystemExit(f"Could not attach to {url}.")
        yield updates
    finally:
        process.terminate()
        process.join()


def main():
    import tallyboost as tb
    from tallyboost.cli.local_cluster import open_local_client

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", nargs="?", default="higgs", help="a name or ROWSxFEATURES")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    xp, (rows, features) = np, workloads.parse_shape(options.shape)
    if options.device == "cuda":
        import cupy as xp
    with tempfile.TemporaryDirectory() as directory, open_local_client(workers=1) as client:
        data = Path(directory, "train")
        workloads.make_workload(rows, features, "", 0, xp).write_parquet(data, 8)
        valid = workloads.make_workload(min(rows, VALIDATION_ROWS), features, "", 1, xp)
        params = {
            "valid": valid.write_parquet(Path(directory, "valid"), 1)
        } | workloads.COMMON_PARAMS
        params |= {"device": options.device, "client": client, "verbose": False}

        def train_model(is_monitored, rounds=options.rounds):
            with dask.config.set({"tallyboost.dashboard": is_monitored}):
                return tb.train(data, "label", n_estimators=rounds, **params)

        def get_round_ms(model):
            return 1000 * model.report["seconds"]["train"] / options.rounds

        train_model(True, 3)  # loads the kernels, and adds the page
        baseline_ms, monitored_ms = [], []
        for _ in range(options.pairs):
            baseline = train_model(False)
            with attach_viewer(urljoin(client.dashboard_link, "tallyboost")) as updates:
                model = train_model(True)
            point_count = len(model.report["training_scores"]["logloss"])
            if model.history != baseline.history or not updates.value:
                raise SystemExit("The models differ, or the viewer received no curve update.")
            baseline_ms.append(get_round_ms(baseline))
            monitored_ms.append(get_round_ms(model))
            totals = (run.report["seconds"]["total"] for run in (baseline, model))
            print(
                f"ms per round: {baseline_ms[-1]:.3f} unmonitored, "
                f"{monitored_ms[-1]:.3f} monitored; "
                "total: {:.2f} s and {:.2f} s; ".format(*totals)
                + f"{point_count} training points, {updates.value} curve updates received",
                flush=True,
            )
    overhead = statistics.median(monitored_ms) / statistics.median(baseline_ms) - 1
    loss = model.history["valid"]["logloss"][-1]
    print(f"Monitoring adds {overhead:.2%} to the median round. Log loss of both: {loss:.4f}")


if __name__ == "__main__":
    main()
