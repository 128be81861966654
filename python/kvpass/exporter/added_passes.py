"""`--load-pass-plugin` and `--add-pass`: further passes, at named points of an export."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvpass.errors import KVPassError
from kvpass.ir.pass_plugins import PassCatalogue, PluginFile

POINTS = ("torch", "attention", "passes")


def as_list(given: Any, flag: str) -> list[Any]:
    """A repeatable flag's keyword takes one value, or a list of them."""
    values = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [each for each in values if not isinstance(each, str | os.PathLike) or "\0" in str(each)]:
        raise KVPassError(f"{flag} must be text, or a list of texts, not {wrong[0]!r:.60}")
    return values


def passes_by_point(requests: Sequence[str], catalogue: PassCatalogue) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for point, text in map(_split, requests):
        found.setdefault(point, []).extend(catalogue.make(text))
    return found


def _split(request: str) -> tuple[str, str]:
    point, _, text = request.partition(":")
    if point not in POINTS or not text:
        raise KVPassError(
            f"--add-pass takes POINT:PASS[=OPTIONS], where POINT is {', '.join(POINTS)}; not {request!r:.60}"
        )
    return point, text


@dataclass(frozen=True)
class AddedPasses:
    plugins: tuple[PluginFile, ...] = ()
    requests: tuple[str, ...] = ()

    @staticmethod
    def read(load_pass_plugin: Any, add_pass: Any) -> "AddedPasses":
        """Runs no plugin, so that finding an export again stays quick."""
        plugins = tuple(map(PluginFile.read, as_list(load_pass_plugin, "--load-pass-plugin")))
        requests = tuple(map(str, as_list(add_pass, "--add-pass")))
        for each in requests:
            _split(each)
        if plugins and not requests:
            raise KVPassError(f"no pass of {plugins[0].path} would run; give --add-pass POINT:PASS too")
        return AddedPasses(plugins, requests)

    @property
    def identity(self) -> str:
        """A digest of what decides their effect, wherever the files are; empty without any."""
        covered = [*(each.digest for each in self.plugins), *self.requests]
        return hashlib.sha256(json.dumps(covered).encode()).hexdigest() if covered else ""

    def as_dict(self) -> dict[str, list[str]]:
        """For the manifest."""
        given = {
            "load_pass_plugin": [each.path.name for each in self.plugins],
            "add_pass": list(self.requests),
        }
        return {name: values for name, values in given.items() if values}

    def by_point(self) -> dict[str, list[Any]]:
        from kvpass.passes.registry import NEUTRAL_PASSES

        return passes_by_point(self.requests, PassCatalogue(NEUTRAL_PASSES, self.plugins))
