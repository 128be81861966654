"""`--verify-diagnostics`: errors against the `expected-error` comments of a test."""

import re
from dataclasses import dataclass

_EXPECTATION = re.compile(r"//.*expected-error\s*(?:@([+-]\d+|below|above))?\s*\{\{(.*)\}\}")
_OFFSETS = {"below": 1, "above": -1, None: 0}


@dataclass(frozen=True)
class Diagnostic:
    source: tuple[str, int] | None
    message: str

    def describe(self, input_name: str) -> str:
        path, line = self.source or ("-", 0)
        where = input_name if path == "-" else path
        return f"{where}{f':{line}' if line else ''}: error: {self.message}"


def unmet_expectations(text: str, errors: list[Diagnostic]) -> list[Diagnostic]:
    """The errors that were not expected, and the expected ones that did not come."""
    left, unmet = list(errors), []
    for number, line in enumerate(text.split("\n"), 1):
        if match := _EXPECTATION.search(line):
            source = ("-", number + (_OFFSETS[match[1]] if match[1] in _OFFSETS else int(match[1])))
            if met := [error for error in left if error.source == source and match[2] in error.message]:
                left.remove(met[0])
            else:
                unmet.append(Diagnostic(source, f'expected error "{match[2]}" was not produced'))
    return [Diagnostic(error.source, f"unexpected error: {error.message}") for error in left] + unmet
