"""Bounds a grammar's regexes before llguidance sees them.

One step over n optional items in a row takes it n * n of time and memory, and its own limits apply only
afterwards. Each such item has a group or a quantifier, so those are counted.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from kvpass.errors import KVPassError

MAX_OPERATORS = 2048

_LARK_TOKEN = re.compile(
    r"""(?://|\#)[^\n]*
    | (?P<string>"(?:\\.|[^"\\])*"?)
    | /(?P<regex>(?:\\.|[^/\\])+)/?
    | (?P<directive>%(?:ignore|import|declare|llguidance))
    | (?P<name>[\w-]+)(?P<colon>(?:\s*\.\s*-?\d+)?\s*:)?
    | (?P<operator>[?*~(\[{])""",
    re.VERBOSE | re.DOTALL,
)


def _in_regex(regex: str) -> int:
    return sum(map(bool, re.findall(r"\\.|(\(\??|[?*{])", regex, re.DOTALL)))


def _patterns(schema: Any) -> Iterator[str]:
    left = [schema]
    while left:
        if isinstance(each := left.pop(), dict):
            if isinstance(each.get("pattern"), str):
                yield each["pattern"]
            if isinstance(each.get("patternProperties"), dict):
                yield from each["patternProperties"]
        left += each.values() if isinstance(each, dict) else each if isinstance(each, list) else []


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _in_lark(lark: str) -> int:
    """A terminal is written out wherever another uses it. All rules count together, under the name ""."""
    counts: dict[str, int] = defaultdict(int)
    uses: dict[str, list[str]] = defaultdict(list, {"": []})
    name, has_schema = "", "%json" in lark
    for token in _LARK_TOKEN.finditer(lark):
        if token["directive"]:
            name = ""
        elif token["colon"]:
            name = token["name"] if _is_terminal(token["name"]) else ""
            uses.setdefault(name, [])
        elif token["name"] and _is_terminal(token["name"]):
            uses[name].append(token["name"])
        elif token["string"] and has_schema:  # it may be a pattern, with operators as escapes
            counts[name] += len(re.findall(r"[?*({]|\\u00", token["string"]))
        elif regex := token["regex"]:
            counts[name] += _in_regex(regex) or "|" in regex
        elif token["operator"]:
            counts[name] += 1
    try:
        order = [each for each in TopologicalSorter(uses).static_order() if each]
    except CycleError as error:
        raise KVPassError(f"the grammar's terminal {error.args[1][0]:.40} is made of itself") from error
    for name in order:  # a terminal that has no operator is optional if it has an empty alternative
        counts[name] = min(counts[name] + sum(counts[each] or 1 for each in uses[name]), 2**31)
    inner = {each for name in order for each in uses[name]} - set(uses[""])
    return sum(count for name, count in counts.items() if name not in inner)


def check_size(grammar: str) -> None:
    """Of what `grammar_of` gives."""
    parts = json.loads(grammar)["grammars"]
    count = sum(_in_lark(each["lark_grammar"]) for each in parts[1:] if "lark_grammar" in each)
    if (count := count + sum(map(_in_regex, set(_patterns(parts))))) > MAX_OPERATORS:
        raise KVPassError(
            f"the schema, regex or grammar has {count:,} groups and quantifiers, "
            f"and may have at most {MAX_OPERATORS:,}"
        )
