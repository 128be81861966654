"""Passes that a user defines in a Python file of their own."""

import hashlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from kvpass.errors import KVPassError, one_line
from kvpass.ir.pass_options import classes_in, make_pass
from kvpass.paths import file_path


@dataclass(frozen=True)
class PluginFile:
    """Read once, so that what runs is what was hashed."""

    path: Path
    source: bytes = field(repr=False)

    @staticmethod
    def read(path: object) -> "PluginFile":
        found = file_path(path, "--load-pass-plugin")
        try:
            return PluginFile(found, found.read_bytes())
        except OSError as error:
            raise KVPassError(f"cannot read the pass plugin {found}: {error.strerror}") from error

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Its faults are not kvpass's, so they are refusals that name its line."""
        try:
            yield
        except KVPassError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [each.lineno for each in frames if each.filename == str(self.path)]
            where = f"{self.path}:{lines[-1]}" if lines else self.path
            raise KVPassError(f"{where}: {what} raised {type(error).__name__}: {one_line(error)}") from error

    def load(self) -> list[Any]:
        """Runs the file, and gives the classes of its passes."""
        module = ModuleType(f"kvpass_plugin_{self.digest[:16]}")
        sys.modules[module.__name__] = module  # where dataclasses look for it
        module.__file__ = str(self.path)
        with self.blamed("loading it"):
            exec(compile(self.source, str(self.path), "exec", dont_inherit=True), vars(module))
        found = [
            each
            for each in classes_in(module)
            if isinstance(getattr(each, "name", None), str)
            and (hasattr(each, "run") or hasattr(each, "passes"))
        ]
        if not found:
            raise KVPassError(f"{self.path} defines no pass: a class with a `name` and `run(self, module)`")
        return found


@contextmanager
def _checking_erasures() -> Iterator[None]:
    """The bindings are built without assertions: they free an op that is in use, and crash later."""
    from iree.compiler import ir

    base: Any = ir.Operation.__base__  # which OpView shares
    unchecked = base.erase

    def erase(op: Any) -> None:
        if any(True for result in op.results for _ in result.uses):
            raise ValueError(f"{op.operation.name} cannot be erased while it has uses; see replace_op")
        unchecked(op)

    base.erase = erase
    try:
        yield
    finally:
        base.erase = unchecked


@dataclass(frozen=True)
class _UserPass:
    name: Any
    inner: Any
    plugin: PluginFile

    def run(self, module: Any) -> None:
        from iree.compiler import ir

        with self.plugin.blamed(self.name), _checking_erasures():
            self.inner.run(module)
        try:
            module.verify()
        except ir.MLIRError as error:
            reason = next((each.message for each in error.error_diagnostics), error.message)
            raise KVPassError(
                f"{self.plugin.path}: {self.name} left IR that is not valid: {reason}"
            ) from error


class PassCatalogue:
    """kvpass's own passes and those of the plugins, by name."""

    def __init__(self, own: Sequence[Any], plugins: Sequence[PluginFile] = ()) -> None:
        self._kinds: dict[str, Any] = {each.name: each for each in own}
        self._homes: dict[str, PluginFile] = {}
        for plugin in {each.digest: each for each in plugins}.values():
            for kind in plugin.load():
                if kind.name in self._kinds or not re.fullmatch(r"[a-z][a-z0-9_-]*", kind.name):
                    raise KVPassError(
                        f"{plugin.path}: a pass needs a name of its own, in lower case with hyphens, "
                        f"not {kind.name!r}"
                    )
                self._kinds[kind.name], self._homes[kind.name] = kind, plugin

    @property
    def kinds(self) -> Mapping[str, Any]:
        return self._kinds

    def make(self, text: str) -> list[Any]:
        """From `NAME` or `NAME=OPTIONS`. A user's pipeline gives several."""
        from kvpass.ir.pass_manager import flattened

        if (name := text.partition("=")[0]) not in self._kinds:
            raise KVPassError(
                f"there is no pass {name!r}; "
                + (
                    f"the plugins have {', '.join(self._homes)}"
                    if self._homes
                    else "see kvpass-opt --list-passes"
                )
            )
        if (plugin := self._homes.get(name)) is None:
            return [make_pass(text, self._kinds)]
        with plugin.blamed(name):
            return [_UserPass(each.name, each, plugin) for each in flattened([make_pass(text, self._kinds)])]
