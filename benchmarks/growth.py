"""Shows how a job's time and peak memory grow with its rows, features, rounds and trees.

    python benchmarks/growth.py --device cpu
    python benchmarks/growth.py --device cuda 1000000x40 10000000x40

Each argument is a case (see cases.py), and ratios are relative to the first. Each runs in a new
process, after a warm-up job on a sample. Memory is the later increase in process or GPU memory.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import cases
import libraries
import memory
import numpy as np

BASE_CASE = "200000x40"
CASES = [BASE_CASE, "2000000x40", "20000000x40", "200000x400", "200000x4000"]
CASES += [
    f"{BASE_CASE}:{token}" for token in ("rounds=200", "max_depth=12", "letters", "files=2000")
]


def measure_case(case: cases.BenchmarkCase, device: str) -> tuple[float, int]:
    """Return the seconds and the peak additional bytes of `case` on `device`."""
    libraries.run_tallyboost(replace(case, train_path=case.test_path, round_count=2), device)
    peak = initial_bytes = memory.get_used_bytes(device)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(libraries.run_tallyboost, case, device)
        while not wait([job], 0.005).done:
            peak = max(peak, memory.get_used_bytes(device))
    return job.result().total_seconds, peak - initial_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    xp, baseline = np if options.device == "cpu" else __import__("cupy"), None
    print("| Case | Seconds | Ratio | Peak, MB | Ratio |\n" + "|---" * 5 + "|")
    for spec in options.cases:
        with tempfile.TemporaryDirectory() as directory:
            case = cases.build_case(spec, Path(directory), options.rounds, None, xp)
            seconds, peak = memory.run_in_subprocess(measure_case, case, options.device)
        baseline = baseline or (seconds, peak)
        cells = f"{seconds:.3g} | {seconds / baseline[0]:.1f} | "
        cells += f"{peak / 1e6:.0f} | {peak / baseline[1]:.1f}"
        print(f"| {spec} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
