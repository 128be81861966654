"""Matches modules as compressed-tensors does: by their name, by `re:` and an expression, or by class.

Releases of transformers have nested a text model in several ways, and a config has the names of its release.
"""

import re
from collections.abc import Collection, Iterable

_PATTERN = "re:"
_NESTINGS = ("model.", "model.language_model.", "language_model.model.", "language_model.")
_NESTING = re.compile(r"^((model|language_model)\.)+")


def is_valid_target(target: str) -> bool:
    try:
        return not target.startswith(_PATTERN) or bool(re.compile(target.removeprefix(_PATTERN)))
    except (re.error, RecursionError, OverflowError):
        return False


def target_within(name: str) -> str:
    """For the modules that have it in their path. A `*` stands for one name of the path."""
    path = re.escape(_NESTING.sub("", name)).replace(r"\*", "[^.]*")
    return rf"{_PATTERN}(.*\.)?{path}(\.|$)"


class ModuleTargets:
    def __init__(self, targets: Iterable[str]) -> None:
        listed = sorted(targets)
        self._names = {_NESTING.sub("", each): each for each in listed if not each.startswith(_PATTERN)}
        self._patterns = {
            each: re.compile(each.removeprefix(_PATTERN)) for each in listed if each.startswith(_PATTERN)
        }

    def best(self, name: str, classes: Collection[str]) -> str | None:
        """A name comes before an expression, and that before a class."""
        if (bare := _NESTING.sub("", name)) in self._names:
            return self._names[bare]
        aliases = [name, *(nesting + bare for nesting in _NESTINGS)]
        for target, pattern in self._patterns.items():
            names_nesting = pattern.pattern.lstrip("^").startswith(("model", "language_model"))
            if any(map(pattern.match, aliases if names_nesting else [name])):
                return target
        return min((each for each in classes if each in self._names), default=None)
