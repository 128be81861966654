"""The patterns of `simplify`. Each returns the replacements of an op's results, or None to keep the op."""

from collections.abc import Callable

from iree.compiler import ir

Replacement = list[ir.Value] | None
Pattern = Callable[[ir.Operation], Replacement]


def for_each(names: str, pattern: Pattern) -> dict[str, Pattern]:
    return {f"aten.{name}": pattern for name in names.split()}
