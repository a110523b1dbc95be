"""Times entire jobs and their rounds against the peer libraries, and reports test quality.

    python benchmarks/jobs.py --device cuda shapes mslr:rank
    python benchmarks/jobs.py --device cpu --real DIRECTORY wide real
    python benchmarks/jobs.py 500000x40:missing:max_depth=10

Each argument is a suite or a case (see cases.py). All libraries run in this process, each after an
untimed warm-up of two rounds. For a job under half a second, the minimum of three runs is reported.
Loading comprises reading, sketching and binning. Ratios are speedups over the faster peer.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import cases
import libraries
import numpy as np
import workloads

REPEAT_BELOW_SECONDS = 0.5


def list_variants(shape: str, narrow: str, wide: str, short: str) -> list[str]:
    """Return variants of `shape`. The token `short` reduces the round count of the slowest."""
    tokens = "max_depth=4", "max_depth=6", f"max_depth=12:{short}", f"leaves:{short}", "missing"
    tokens += "onehot", "coarse", "skewed", "categories", "strings", f"letters:{short}", "valid"
    tokens += "subsample=0.5", "colsample_bytree=0.5", "colsample_bynode=0.5", "files=2000"
    tokens += "pandas", "estimator", "command"
    sizes = "1000x28", "20000x10:leaves", narrow, f"{wide}:{short}"
    return [*sizes, *(f"{shape}:{token}" for token in tokens)]


REAL_DATASETS = ["adult", "amazon_access", "covertype_sample", "higgs_sample", "letter", "mq2008"]
SUITES = {
    "cuda": {
        "shapes": ["small", "higgs", "mslr", "epsilon", "airline"],
        "resident": [f"{shape}:resident:rounds=1" for shape in workloads.DATASET_SHAPES],
        "wide": list_variants("2000000x40", "10000000x5", "50000x5000", "rounds=20"),
        "large": ["100000000x28:rounds=20"],
        "real": REAL_DATASETS,
    },
    "cpu": {
        "shapes": ["small", "1000000x28", "360000x136", "20000x2000", "4000000x13"],
        "wide": list_variants("200000x40", "1000000x5", "5000x5000", "rounds=10"),
        "large": ["10000000x28:rounds=10"],
        "real": REAL_DATASETS,
    },
}


def measure_case(run, case: cases.BenchmarkCase, device: str) -> libraries.BenchmarkResult:
    # Kernels are compiled for the data's dimensions, so tallyboost warms up on the training set.
    warmup_path = case.train_path if run is libraries.run_tallyboost else case.test_path
    run(replace(case, train_path=warmup_path, round_count=2), device)
    results = [run(case, device)]
    if results[0].total_seconds < REPEAT_BELOW_SECONDS:
        results += [run(case, device), run(case, device)]
    return min(results, key=lambda result: result.total_seconds)


def compare_libraries(spec: str, case: cases.BenchmarkCase, runs: list, device: str) -> list[float]:
    """Print the table row `spec` for each of `runs` on `case`, and return its speedups."""
    results = [measure_case(run, case, device) for run in runs]
    seconds = [(result.total_seconds, result.training_seconds or np.nan) for result in results]
    total, training = np.transpose(seconds)
    cells, ratios = [spec], []
    for times in (total, total - training, 1000 * training / case.round_count):
        ratios.append(min(times[1:], default=np.nan) / times[0])
        formatted = " / ".join(f"{value:.3g}" for value in times), f"{ratios[-1]:.2f}"
        cells += ("", "") if np.isnan(times[0]) else formatted
    quality = [
        case.test_workload.compute_metric(np.asarray(result.predict_margins()))
        for result in results
    ]
    print("|", " | ".join([*cells, " / ".join(f"{q:.4f}" for q in quality)]), "|", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="shapes, wide, large, real, resident, or a case")
    parser.add_argument("--device", choices=list(SUITES), default="cpu")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--real", type=Path, help="a directory of datasets, as for quality.py")
    parser.add_argument("--no-peers", action="store_true", help="run only tallyboost")
    options = parser.parse_args()
    runs, xp = [libraries.run_tallyboost, libraries.run_xgboost], np
    if options.device == "cuda":
        import cupy as xp
    else:
        runs.append(libraries.run_lightgbm)
    runs = runs[:1] if options.no_peers else runs
    print("Cells list", " / ".join(run.__name__.removeprefix("run_") for run in runs))
    print("| Case | Total, s | Ratio | Loading, s | Ratio | Round, ms | Ratio | Quality |")
    print("|---" * 8 + "|")
    for suite in options.suites:
        ratios = []
        for spec in SUITES[options.device].get(suite, [suite]):
            with tempfile.TemporaryDirectory() as directory:
                case = cases.build_case(spec, Path(directory), options.rounds, options.real, xp)
                ratios.append(compare_libraries(spec, case, runs, options.device))
            if xp is not np:
                xp.get_default_memory_pool().free_all_blocks()
        if len(ratios) > 1 and not options.no_peers:
            means = (f" | {mean:.2f} |" for mean in np.exp(np.nanmean(np.log(ratios), axis=0)))
            print(f"| Geometric mean of {suite} |{''.join(means)} |")


if __name__ == "__main__":
    main()
