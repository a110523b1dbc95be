"""Measures the bytes, time and test loss of entire jobs in each voting mode, on CPU workers.

    python benchmarks/voting.py 400000x1000 --workers 2 --modes off exact auto
    python benchmarks/voting.py 200000x2000 --workers 8 --modes off approximate --sort-by f0
    sudo python benchmarks/voting.py 100000x1000 --workers 2 --modes off auto --link 1gbit

With --link, each worker runs in a separate network namespace, shaped to that rate. This requires
Linux, root and iproute2. If the kernel cannot shape traffic, --throttle 1e9 delays each worker by
the transfer time of its messages at that many bits per second.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import distributed
import numpy as np
import workloads
from dask.system import CPU_COUNT

import tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client
from tallyboost.engine import events
from tallyboost.engine.events import Event

SUBNET = "10.203.0"  # exists only inside this script's namespaces


def run_command(command):
    subprocess.run(command.split(), check=True)


def rerun_in_namespaces(workers, rate):
    """Run this script again in a hub namespace, bridged to one shaped namespace for each worker."""
    hub = f"tallyboost{os.getpid()}"
    with contextlib.ExitStack() as stack:
        for name in [hub, *(f"{hub}-{rank}" for rank in range(workers))]:
            run_command(f"ip netns add {name}")
            stack.callback(run_command, f"ip netns delete {name}")
            run_command(f"ip -n {name} link set lo up")
        run_command(f"ip -n {hub} link add switch up type bridge")
        run_command(f"ip -n {hub} address add {SUBNET}.1/24 dev switch")
        for rank in range(workers):
            host = f"{hub}-{rank}"
            run_command(f"ip -n {hub} link add port{rank} type veth peer name eth0 netns {host}")
            run_command(f"ip -n {hub} link set port{rank} master switch up")
            run_command(f"ip -n {host} address add {SUBNET}.{rank + 2}/24 dev eth0")
            run_command(f"ip -n {host} link set eth0 up")
            run_command(
                f"tc -n {host} qdisc add dev eth0 root tbf rate {rate} burst 256k latency 50ms"
            )
        command = ["ip", "netns", "exec", hub, sys.executable, *sys.argv, "--hub", hub]
        subprocess.run(command, check=True)


@contextlib.contextmanager
def open_namespaced_client(workers, hub):
    options = {"dashboard_address": "127.0.0.1:0", "silence_logs": 40}
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(
            distributed.LocalCluster(n_workers=0, host=f"{SUBNET}.1", **options)
        )
        for rank in range(workers):
            command = ["ip", "netns", "exec", f"{hub}-{rank}", sys.executable, "-m", "dask"]
            command += ["worker", cluster.scheduler_address, f"--host={SUBNET}.{rank + 2}"]
            command += [f"--nthreads={max(CPU_COUNT // workers, 1)}", "--no-dashboard"]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
        client = stack.enter_context(distributed.Client(cluster))
        client.wait_for_workers(workers, timeout=120)
        yield client


def throttle_messages(bits_per_second):
    """Runs on each worker. Its messages are delayed one after another, as on a single link."""

    def simulate_separate_host(transport):
        transport.is_single_host, transport.workers_per_host = False, 1

    events.subscribe(Event.JOB_STARTED, simulate_separate_host)
    events.subscribe(Event.MESSAGE_SENDING, lambda size: time.sleep(8 * size / bits_per_second))


def write_data(options, directory):
    rows, features = workloads.parse_shape(options.shape)
    data = workloads.make_workload(rows, features, "", 0)
    if options.sort_by:
        order = np.argsort(data.to_table()[options.sort_by].to_numpy(), kind="stable")
        data = workloads.Workload(data.x.take(order, axis=1), data.label[order], None)
    test = workloads.make_workload(50_000, features, "", 1)
    return data.write_parquet(directory / "data", 24), test.write_parquet(directory / "test", 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", help="ROWSxFEATURES")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--modes", nargs="+", default=["off", "exact", "approximate", "auto"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--sort-by", help="a column, such as f0 or label")
    parser.add_argument("--link", help="a rate for tc, such as 1gbit")
    parser.add_argument("--throttle", type=float, help="bits per second, such as 1e9")
    parser.add_argument("--hub", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.link and not options.hub:
        return rerun_in_namespaces(options.workers, options.link)
    topology = options.workers, options.hub
    cluster = (
        open_namespaced_client(*topology) if options.hub else open_local_client(options.workers)
    )
    with tempfile.TemporaryDirectory() as directory:
        data, test = write_data(options, Path(directory))
        with cluster as client:
            params = {"device": "cpu", **workloads.COMMON_PARAMS}
            for mode in ("off", "exact"):  # compiles every kernel
                tb.train(test, "label", n_estimators=1, voting=mode, **params)
            if options.throttle:
                client.run(throttle_messages, options.throttle)
            for mode in options.modes:
                model = tb.train(data, "label", n_estimators=options.rounds, voting=mode, **params)
                report, loss = model.report, model.evaluate(test, device="cpu")["logloss"]
                print(
                    f"{mode}: {report['bytes_exchanged'] / 1e6:,.0f} MB, log loss {loss:.5f}, "
                    f"{report['seconds']['train']:.1f} s training "
                    f"({report['seconds']['exchange']:.1f} exchanging), "
                    f"voted in {report['voted_rounds']} rounds",
                    flush=True,
                )


if __name__ == "__main__":
    main()
