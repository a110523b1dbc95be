"""Prints the tables of docs/cost-model.md: a model of a round at depth 8, without voting."""

import math

DEPTH, BINS = 8, 256
# Fitted to four timings on one H100, using the code path of a multi-worker job.
FIXED_MS, FIXED_MS_PER_FEATURE = 0.85, 0.0016
ROW_NS, ROW_NS_PER_FEATURE = 0.117, 0.0022
SINGLE_GRAPH_SAVING_MS = 0.4  # saved by a single GPU, which never waits for the host
# Assumed, not measured: GB/s per GPU, and microseconds per hop.
LINKS = {"NVLink": (300, 3), "Ethernet, 100 Gbit/s": (12.5, 30), "Ethernet, 10 Gbit/s": (1.25, 50)}
HOST_OVERHEAD_US = 50  # assumed, to launch a collective and observe its completion
BUILT_ROW_FRACTION = 0.35  # of rows, in a level's smaller siblings


def iter_levels(rows, features):
    """Yield the histogram values to reduce and the rows per bin, for each level of a tree."""
    yield 2 * BINS * features, rows / BINS
    for level in range(1, DEPTH):
        nodes = 2 ** (level - 1)
        yield nodes * 2 * BINS * features, BUILT_ROW_FRACTION * rows / nodes / BINS


def estimate_compute_ms(rows, features, gpus):
    ms_per_row = (ROW_NS + ROW_NS_PER_FEATURE * features) / 1e6
    return FIXED_MS + FIXED_MS_PER_FEATURE * features + ms_per_row * rows / gpus


def estimate_nccl_ms(rows, features, gpus, link):
    bandwidth, hop_us = LINKS[link]
    collectives, nbytes = 2, 0.0
    for values, rows_per_bin in iter_levels(rows, features):
        negotiates_width = values >= 1 << 16
        collectives += 1 + negotiates_width
        nbytes += values * (4 if negotiates_width and rows_per_bin * 2**14 < 2**31 else 8)
    latency = collectives * (HOST_OVERHEAD_US + 2 * math.log2(gpus) * hop_us) / 1e3
    return latency + 2 * (gpus - 1) / gpus * nbytes / bandwidth / 1e6


def estimate_packed_mb(rows, features, workers):
    """Return the bit-packed megabytes that each of `workers` sends through Dask per round."""
    bits = sum(
        n * (14 + math.log2(1 + rows_per_bin / workers))
        for n, rows_per_bin in iter_levels(rows, features)
    )
    return bits / 8e6 * (workers - 1) / workers


def main():
    for rows, features in [(100_000, 50), (400_000, 2000), (100_000_000, 13)]:
        single_gpu_ms = estimate_compute_ms(rows, features, 1) - SINGLE_GRAPH_SAVING_MS
        print(f"one GPU, {rows:,} x {features}: {single_gpu_ms:.2f} ms")
    for shape in [(100_000, 1000, 2), (400_000, 1000, 2), (400_000, 2000, 8)]:
        sent_mb = estimate_packed_mb(*shape)
        print(f"Dask, {shape}: {sent_mb:.0f} MB, or {8 * sent_mb:.0f} ms at 1 Gbit/s")
    gpu_counts = [8, 16, 32, 64, 128, 256]
    print("\n| Data | Link |", " | ".join(map(str, gpu_counts)), "|")
    print("|---|---|" + "---|" * len(gpu_counts))
    for rows, features in [(10**9, 28), (4 * 10**8, 136), (4 * 10**7, 2000)]:
        for link in LINKS:
            times = [
                estimate_compute_ms(rows, features, n) + estimate_nccl_ms(rows, features, n, link)
                for n in gpu_counts
            ]
            cells = " | ".join(f"{time:.{int(time < 10)}f}" for time in times)
            print(f"| {rows // 10**6:,}M × {features:,} | {link} | {cells} |")  # noqa: RUF001


if __name__ == "__main__":
    main()
