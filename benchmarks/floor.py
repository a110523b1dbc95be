"""Prints the lower bound that an H100's memory bandwidth sets on the time of a depth-8 tree."""

import workloads

DEPTH, BINS, BYTES_PER_SECOND = 8, 256, 3.0e12  # the bandwidth of a device-to-device copy
BUILT_ROW_FRACTION = 0.27  # of rows, in a level's smaller siblings, on these workloads
GRADIENT_BYTES, PARTITION_BYTES, LOSS_BYTES, HISTOGRAM_ENTRY_BYTES = 8, 5, 16, 16


def estimate_tree_bytes(rows: int, features: int) -> float:
    """Count a read of each accumulated row's bins and gradients, and each histogram twice."""
    accumulated = rows * (1 + (DEPTH - 1) * BUILT_ROW_FRACTION) * (features + GRADIENT_BYTES)
    histograms = (2**DEPTH - 1) * features * BINS * HISTOGRAM_ENTRY_BYTES * 2
    return accumulated + rows * (DEPTH * PARTITION_BYTES + LOSS_BYTES) + histograms


if __name__ == "__main__":
    for name, shape in workloads.DATASET_SHAPES.items():
        nbytes = estimate_tree_bytes(*shape)
        print(f"{name}: {nbytes / 1e9:.2f} GB, {1000 * nbytes / BYTES_PER_SECOND:.2f} ms")
