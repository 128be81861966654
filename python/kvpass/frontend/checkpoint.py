"""A model's files, and what tells one checkpoint from another. Needs no torch."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kvpass.errors import KVPassError, one_line
from kvpass.frontend.digests import Digests
from kvpass.frontend.encodings import in_plain_utf8
from kvpass.hub import download
from kvpass.planning.adapter_config import ADAPTER_CONFIG
from kvpass.planning.config_file import read_json_object
from kvpass.planning.exportable import has_own_code
from kvpass.quantisation.config import quantization_config_of

TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
CODE_FILES = "*.py"
_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")


def read_side_file(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise KVPassError(f"{path} is damaged: {one_line(error)}") from error
    if not isinstance(values, dict):
        raise KVPassError(f"{path} is damaged: it must hold a JSON object")
    return values


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _class_names(auto_map: Any) -> list[str]:
    """Each is `module.Class`, or `repository--module.Class`."""
    if isinstance(auto_map, dict | list):
        entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
        return [name for entry in entries for name in _class_names(entry)]
    return [auto_map] if isinstance(auto_map, str) else []


def _tokenizer_classes(folder: Path) -> list[str]:
    classes = read_side_file(folder / "tokenizer_config.json").get("auto_map")
    return _class_names(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _digest_of(listed: object) -> str:
    return hashlib.sha256(repr(listed).encode()).hexdigest()


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what finds them again: a hub id or an absolute path
    revision: str | None  # the hub's commit
    folder: Path
    weight_files: tuple[Path, ...]

    @cached_property
    def plain_folder(self) -> Path:
        """The folder for transformers: in UTF-8, and without an adapter, which it would load by itself."""
        return in_plain_utf8(self.folder, self, without=[ADAPTER_CONFIG])

    @property
    def has_tokenizer(self) -> bool:
        return bool(_matching(self.folder, _VOCABULARY_FILES)) or self.has_tokenizer_code

    @property
    def has_tokenizer_code(self) -> bool:
        return bool(_tokenizer_classes(self.folder))

    def list_digests(self, digests: Digests, patterns: tuple[str, ...]) -> list[tuple[str, str]]:
        paths = sorted([*self.weight_files, *_matching(self.folder, patterns)])
        return [(path.name, digests.of(path, is_weights=path in self.weight_files)) for path in paths]


@dataclass(frozen=True)
class Checkpoint(ModelFiles):
    is_trusted: bool = False
    adapter: ModelFiles | None = None
    is_given_as_adapter: bool = False  # the user named only the adapter, whose config names this base

    @property
    def as_given(self) -> ModelFiles:
        return self.adapter if self.adapter and self.is_given_as_adapter else self

    @property
    def text_files(self) -> ModelFiles:
        """A tuned model's tokenizer is saved with its adapter."""
        return self.adapter if self.adapter and self.adapter.has_tokenizer else self

    @cached_property
    def has_own_code(self) -> bool:
        return has_own_code(read_json_object(self.folder / "config.json"))

    @property
    def is_quantised(self) -> bool:
        return bool(quantization_config_of(read_json_object(self.folder / "config.json")))

    @property
    def runs_own_code(self) -> bool:
        return self.is_trusted and self.has_own_code

    @property
    def runs_tokenizer_code(self) -> bool:
        return self.is_trusted and self.text_files.has_tokenizer_code

    def identity(self, digests: Digests | None = None) -> str:
        """A digest of the weights, the config, the tokenizer and the model's code. Saved caches carry it."""
        digests = digests or Digests()
        own = self.list_digests(digests, (*TEXT_FILES, CODE_FILES) if self.runs_own_code else TEXT_FILES)
        return _digest_of([own, self.adapter.list_digests(digests, TEXT_FILES)] if self.adapter else own)

    def other_code(self, digests: Digests) -> str:
        """A digest of the code that is run besides: the tokenizer's, and that in other repositories."""
        names, folders = [], []
        if self.runs_own_code:
            names += _class_names(read_json_object(self.folder / "config.json")["auto_map"])
        if self.runs_tokenizer_code:
            names += _tokenizer_classes(self.text_files.folder)
            folders.append(self.text_files.folder)
        for repository in sorted({name.partition("--")[0] for name in names if "--" in name}):
            is_local = Path(repository).is_dir()
            folders.append(
                Path(repository) if is_local else download(repository, None, [CODE_FILES], needed=[])
            )
        paths = [path for folder in folders for path in sorted(_matching(folder, (CODE_FILES,)))]
        return _digest_of([(path.name, digests.of(path)) for path in paths])
