"""Draws the `peers` suite, a row of panels for each model: chart.py JSON OUTPUT"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib import pyplot


def main(source: Path, output: Path) -> None:
    models = json.loads(source.read_bytes())["peers"]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvpass", "font.size": 8}
    size = (11, 2 * len(models))
    figure, rows = pyplot.subplots(
        len(models), 4, figsize=size, sharey="row", squeeze=False, layout="constrained"
    )
    for row, (model, workloads) in zip(rows, models.items(), strict=True):
        for panel, (workload, rates) in zip(row, workloads.items(), strict=True):
            panel.axvline(np.median(rates.pop("the machine's limit")), color="black", linestyle=":")
            low, middle, high = np.array([np.quantile(each, [0.25, 0.5, 0.75]) for each in rates.values()]).T
            colours = ["tab:blue" if name == "kvpass" else "silver" for name in rates]
            panel.barh(list(rates), middle, xerr=[middle - low, high - middle], color=colours)
            panel.set_title(f"{model.removesuffix('-Instruct')}: {workload}", fontsize=8)
        row[0].invert_yaxis()
    figure.supxlabel(
        "tokens a second: median and quartiles; dotted, the limit of memory or of f32 arithmetic"
    )
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
