"""The table in docs/models.md that says what becomes of each model type."""

import fcntl
import re
from collections import defaultdict
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
MATCHES, LIMITED, REFUSED = "matches", "matches while its indexer keeps every key", "refused"
ENCODER, ENCODER_DECODER, NOT_BUILT = "an encoder made causal", "an encoder-decoder: refused", "not tried"

_SECTION = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.DOTALL)


def read_table(manual):
    """Each type's outcome."""
    rows = re.findall(r"(?m)^\| (.+) \| \d+ \| (.+) \|$", _SECTION.search(manual)[0])
    return {model_type: outcome for outcome, types in rows for model_type in types.split(", ")}


def decoder_counts(outcomes):
    """How many match, how many do up to some length, and how many could be tried."""
    tried = [each for each in outcomes.values() if each.startswith((MATCHES, REFUSED))]
    return tried.count(MATCHES), tried.count(LIMITED), len(tried)


def with_table(manual, outcomes):
    types = defaultdict(list)
    for model_type, outcome in sorted(outcomes.items()):
        types[outcome].append(model_type)
    kinds = (MATCHES, REFUSED, ENCODER, ENCODER_DECODER, NOT_BUILT)

    def place(outcome):
        kind = next(number for number, each in enumerate(kinds) if outcome.startswith(each))
        return kind, -len(types[outcome]), outcome

    rows, (matching, limited, tried) = sorted(types, key=place), decoder_counts(outcomes)
    lines = [
        f"Of the {tried} decoder types that can be tried, {matching} match ({matching / max(tried, 1):.0%}), "
        f"and {limited} more do in a short context.",
        "",
        "| outcome | count | `model_type` |",
        "|---|---|---|",
        *(f"| {each} | {len(types[each])} | {', '.join(types[each])} |" for each in rows),
    ]
    return _SECTION.sub(lambda _: "\n".join(lines) + "\n", manual)


def record(model_type, outcome, known_types):
    """Several test processes may do this at once."""
    with MANUAL.open("r+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        manual = file.read()
        outcomes = {name: each for name, each in read_table(manual).items() if name in known_types}
        file.seek(0)
        file.write(with_table(manual, outcomes | {model_type: outcome}))
        file.truncate()
