"""Prints a host's results as the Markdown of docs/performance.md."""

from collections.abc import Iterator, Sequence
from statistics import median

from results import LIMIT, OWN, RELEASE, WORKLOADS, Results, best_peer, in_order, ratios

# The suites that compare kvpass with one other system: the unit, and whether more is better.
_PAIRED = {
    "release": ("tokens/s", True),
    "release-batch": ("tokens/s", True),
    "quantise": ("million weights/s", True),
    "first-token": ("s", False),
    "export": ("s", False),
}
_WAITS = ("first token", "gaps")


def _table(header: Sequence[str], rows: list[list[str]]) -> str:
    """A row's model and weights are left out where they are those of the row above."""
    lines, above = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"], ["", ""]
    for row in rows:
        same = 2 if row[:2] == above else 1 if row[0] == above[0] else 0
        lines.append("|" + " |" * same + "".join(f" {cell} |" for cell in row[same:]))
        above = row[:2]
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _ratio(own: list[float], baseline: list[float], is_more_better: bool = True) -> str:
    """A loss is in bold."""
    low, middle, high = (round(each, 2) for each in ratios(own, baseline))
    mark = "**" if (middle < 1 if is_more_better else middle > 1) else ""
    return f"{mark}{middle:.2f}{mark}" + (f" ({low:.2f} to {high:.2f})" if len(own) > 1 else "")


def _against_peers(rows: Results) -> Iterator[str]:
    lines = []
    for model, weights, row in in_order(rows):
        for workload in WORKLOADS:
            rates, (peer, credited) = row["rates"][workload], best_peer(row, workload)
            rate = _number(median(credited))
            if credited != rates[peer]:
                rate += f" ({_number(median(rates[peer]))} as timed)"
            limit = f"the {row['product']} peak" if workload.startswith("prefill") else "bandwidth"
            share = f"{ratios(rates[OWN], rates[LIMIT])[1]:.0%} of {limit}"
            own = _number(median(rates[OWN]))
            lines.append([model, weights, workload, own, peer, rate, _ratio(rates[OWN], credited), share])
    yield _table(["model", "weights", "work", OWN, "best peer", "its rate", "ratio", "of the limit"], lines)

    lines = []
    for model, weights, row in in_order(rows):
        formats: dict[str, dict[str, None]] = {}
        for name in next(iter(row["trial"].values())):
            engine, _, kind = name.partition(",")[0].rpartition(" ")
            formats.setdefault(engine, {})[kind] = None
        tried = "; ".join(f"{engine} {', '.join(kinds)}" for engine, kinds in formats.items())
        failed = f". Failed: {'; '.join(row['failed'])}" if row["failed"] else ""
        rounds = len(row["rates"][WORKLOADS[0]][OWN])
        lines.append([model, weights, str(rounds), str(row["steps"]), tried + failed])
    yield _table(["model", "weights", "rounds", "decode steps", "peers tried"], lines)


def _against_limits(rows: Results) -> Iterator[list[str]]:
    for model, weights, row in in_order(rows):
        for work, rates in row["rates"].items():
            low, share, high = ratios(rates[OWN], rates[LIMIT])
            limit = f"the {row['product']} peak" if work.startswith("prefill") else "bandwidth"
            shown = f"{share:.0%} ({low:.0%} to {high:.0%}) of {limit}"
            yield [model, weights, work, _number(median(rates[OWN])), shown, str(len(rates[OWN]))]


def _serving(rows: Results) -> Iterator[list[str]]:
    for model, weights, row in in_order(rows):
        for work, servers in row.items():
            for name, found in servers.items() if OWN in servers else ():
                ratio = "" if name == OWN else _ratio(servers[OWN]["rates"], found["rates"])
                times = (" / ".join(f"{1000 * each:.0f}" for each in found[what]) for what in _WAITS)
                yield [model, weights, work, name, _number(median(found["rates"])), ratio, *times]


def _paired(results: Results) -> Iterator[list[str]]:
    for suite, (unit, is_more_better) in _PAIRED.items():
        for model, weights, row in in_order(results.get(suite, {})):
            for work, figures in row.items():
                own, other = figures[OWN], next((name for name in figures if name != OWN), None)
                cells = ["", "", ""]
                if other:
                    cells = [
                        other,
                        _number(median(figures[other])),
                        _ratio(own, figures[other], is_more_better),
                    ]
                yield [model, weights, f"{work}, {unit}", _number(median(own)), *cells, str(len(own))]
    for model, weights, row in in_order(results.get("memory", {})):
        for what, own in row[OWN].items():
            other = [RELEASE, f"{row[RELEASE][what] / 1e6:.0f}"] if RELEASE in row else ["", ""]
            yield [model, weights, f"{what}, MB", f"{own / 1e6:.0f}", *other, "", "1"]


def _losses(rows: Results) -> Iterator[list[str]]:
    for model, _, row in in_order(rows):
        for system, loss in row["mean KL"].items():
            yield [model, system, f"{loss:.2g}", f"{row['bytes'][system] / 1e6:.1f}"]


def markdown(results: Results) -> str:
    parts = [f"### {results['host']}, {results['threads']} threads"]
    if "peers" in results:
        parts += _against_peers(results["peers"])
    if rows := list(_against_limits(results.get("limits", {}))):
        parts.append(_table(["model", "weights", "work", OWN, "of the limit", "rounds"], rows))
    if rows := list(_serving(results.get("serving", {}))):
        header = ["model", "weights", "16 clients", "server", "tokens/s", "kvpass's ratio"]
        waits = [f"{what}, ms: median / p99" for what in ("time to first token", "inter-token latency")]
        parts.append(_table([*header, *waits], rows))
    paired = sorted(_paired(results), key=lambda row: not row[0].endswith("-widths"))
    if rows := [[*row[:4], row[-1]] for row in paired]:
        parts.append(_table(["model", "weights", "measure", OWN, "rounds"], rows))
    if rows := [row for row in paired if row[4]]:
        parts.append(
            _table(["model", "weights", "measure", OWN, "baseline", "its figure", "ratio", "rounds"], rows)
        )
    if rows := list(_losses(results.get("loss", {}))):
        parts.append(_table(["model", "system", "mean KL", "MB"], rows))
    return "\n\n".join(parts)
