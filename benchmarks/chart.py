"""Draws docs/performance.png from the tables of the five shapes in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
SECTIONS = ("One H100", "2 CPU threads", "16 CPU threads")
COLUMNS = {"Whole job, from Parquet": 2, "A round": 6}


def read_table_rows(section: str) -> list[list[str]]:
    """Return the cells of each dataset's row in the table under the heading `section`."""
    text = PAGE_PATH.read_text().partition(f"### {section}\n")[2].partition("\n#")[0]
    lines = [line for line in text.splitlines() if line.startswith("| ")][1:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [row for row in rows if not row[0].startswith("Geometric")]


def main() -> None:
    figure, all_axes = plt.subplots(1, len(SECTIONS), figsize=(12, 3.6), layout="constrained")
    for section, axes in zip(SECTIONS, all_axes, strict=True):
        rows = read_table_rows(section)
        positions = np.arange(len(rows))
        for offset, (name, column) in zip((-0.2, 0.2), COLUMNS.items(), strict=True):
            bars = axes.barh(
                positions + offset, [float(row[column]) for row in rows], 0.4, label=name
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(positions, [row[0].partition(", ")[0] for row in rows])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=section, xlabel="Speedup over the faster peer")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle("Synthetic data, 100 rounds at depth 8")
    figure.savefig(PAGE_PATH.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
