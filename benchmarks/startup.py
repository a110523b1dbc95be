"""Times three consecutive processes that each import tallyboost and fit 10,000 rows.

    python benchmarks/startup.py --device cpu

The first starts with an empty kernel cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

SCRIPT = "import tallyboost as tb; tb.train({!r}, 'label', device={!r})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as directory:
        data = workloads.make_workload(10_000, 28, "", 0).write_parquet(Path(directory, "data"), 1)
        caches = {
            name: str(Path(directory, name)) for name in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR")
        }
        command = sys.executable, "-c", SCRIPT.format(str(data), device)
        for ordinal in ("first", "second", "third"):
            start_time = time.perf_counter()
            subprocess.run(command, check=True, env=os.environ | caches)
            seconds = time.perf_counter() - start_time
            print(f"The {ordinal} process took {seconds:.2f} s.", flush=True)


if __name__ == "__main__":
    main()
