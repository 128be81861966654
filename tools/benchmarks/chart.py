"""Draws the `peers` suite, a row of panels for each model and type of weights: chart.py JSON OUTPUT"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from results import LIMIT, OWN, WORKLOADS, Results, best_peer, in_order, ratios, read


def draw(panel: Axes, row: Results, workload: str) -> None:
    """kvpass and the best peer."""
    rates, (peer, credited) = row["rates"][workload], best_peer(row, workload)
    low, middle, high = np.quantile([rates[OWN], credited], [0.25, 0.5, 0.75], axis=1)
    panel.barh([0, 1], middle, xerr=[middle - low, high - middle], color=["lightskyblue", "silver"])
    for at, label in enumerate([f"{OWN}: {ratios(rates[OWN], credited)[1]:.2f}x", peer.partition(",")[0]]):
        panel.annotate(label, (0, at), (3, 0), textcoords="offset points", va="center", fontsize=7)
    panel.axvline(np.median(rates[LIMIT]), color="black", linestyle=":")
    panel.set_yticks([])
    panel.invert_yaxis()


def main(source: Path, output: Path) -> None:
    results = read(source)
    rows = in_order(results["peers"])
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvpass", "font.size": 8}
    size = (11, 0.7 + 0.9 * len(rows))
    figure, grid = pyplot.subplots(
        len(rows), len(WORKLOADS), figsize=size, squeeze=False, layout="constrained"
    )
    for panels, (model, weights, row) in zip(grid, rows, strict=True):
        panels[0].set_ylabel(f"{model}\n{weights}", rotation=0, ha="right", va="center")
        for panel, workload in zip(panels, WORKLOADS, strict=True):
            draw(panel, row, workload)
    for panel, workload in zip(grid[0], WORKLOADS, strict=True):
        panel.set_title(workload, fontsize=9)
    figure.supxlabel(
        f"Tokens a second on {results['host']} with {results['threads']} threads: median and quartiles. "
        "Dotted: the limit of memory, or of kvpass's product.\n"
        "On the wide models, a peer's prefill is scaled up for the part of the last layer that kvpass skips.",
        fontsize=8,
    )
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
