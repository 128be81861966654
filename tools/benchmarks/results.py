"""The file of one host's results. It needs only the standard library, as the chart is drawn without kvpass.

{"host": NAME, "threads": N, SUITE: {"MODEL WEIGHTS": what the suite returned}}
"""

import json
import statistics
from pathlib import Path
from typing import Any

OWN, RELEASE, LIMIT = "kvpass", "the release", "the machine's limit"
WORKLOADS = ["prefill of 512", "prefill of 2048", "decode at depth 64", "decode at depth 2048"]
WEIGHTS = ["bf16", "int8", "int4"]

Results = dict[str, Any]


def row_name(model: str, weights: str) -> str:
    return f"{Path(model).name.removesuffix('-Instruct')} {weights}"


def read(path: Path) -> Results:
    results: Results = json.loads(path.read_bytes())
    if not isinstance(results, dict) or "host" not in results:
        raise ValueError("it names no host")
    return results


def write(path: Path, results: Results) -> None:
    """With four digits, and all at once, so that an interruption loses no earlier row."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(rounded) + "\n")
    partial.replace(path)


def in_order(rows: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Each row's model, weights and figures. The wide models come first, and the rest as they were run."""
    found = [(name.rpartition(" ")[0], name.rpartition(" ")[2], row) for name, row in rows.items()]
    models = [model for model, _, _ in found]
    return sorted(
        found,
        key=lambda each: (not each[0].endswith("-widths"), models.index(each[0]), WEIGHTS.index(each[1])),
    )


def best_peer(row: Results, workload: str) -> tuple[str, list[float]]:
    """Of a row of the `peers` suite: its name, and its rates for equal work."""
    rates, credits = row["rates"][workload], row["credit"][workload]
    name = max(credits, key=lambda name: statistics.median(rates[name]) * credits[name])
    return name, [each * credits[name] for each in rates[name]]


def ratios(own: list[float], baseline: list[float]) -> list[float]:
    """The lower quartile, the median and the upper quartile of the rounds' ratios."""
    each = [a / b for a, b in zip(own, baseline, strict=True)]
    return statistics.quantiles(each, method="inclusive") if len(each) > 1 else each * 3
