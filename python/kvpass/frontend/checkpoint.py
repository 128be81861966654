"""Finds a model's files, and tells one checkpoint from another. Needs no torch."""

import glob
import hashlib
import importlib.util
import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kvpass.artifact.manifest import is_plain_name
from kvpass.errors import KVPassError, one_line
from kvpass.frontend.encodings import in_plain_utf8
from kvpass.hub import check_revision, downloading, is_hub_id
from kvpass.paths import file_path
from kvpass.planning.config_file import read_config, read_json_object

_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_CODE_FILES = "*.py"
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_INDEX = ".index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # what finds it again: a hub id or an absolute path
    revision: str | None  # the hub's commit
    folder: Path
    weight_files: tuple[Path, ...]
    is_trusted: bool = False
    _hashed_states: dict[Path, tuple[int, ...]] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def plain_folder(self) -> Path:
        """What transformers is given."""
        return in_plain_utf8(self.folder, self)

    @cached_property
    def has_own_code(self) -> bool:
        classes = read_config(self.folder).get("auto_map")
        return isinstance(classes, dict) and "AutoModelForCausalLM" in classes

    @property
    def is_quantised(self) -> bool:
        return bool(read_json_object(self.folder / "config.json").get("quantization_config"))

    @property
    def runs_own_code(self) -> bool:
        return self.is_trusted and self.has_own_code

    def identity(self) -> str:
        """A digest of the weights, the config, the tokenizer and any code that is run."""
        patterns = (*_TEXT_FILES, _CODE_FILES) if self.runs_own_code else _TEXT_FILES
        texts = [path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()]
        paths = sorted([*self.weight_files, *texts])
        self._hashed_states.update({path: _state(path) for path in paths})
        return hashlib.sha256(repr([(path.name, _digest(path)) for path in paths]).encode()).hexdigest()

    def check_unchanged(self) -> None:
        """Since `identity`. Otherwise an export would be stored under the digest of other weights."""
        if changed := [path for path, state in self._hashed_states.items() if _state(path) != state]:
            raise KVPassError(f"{changed[0]} changed during the export; export the model again")


def _state(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest(path: Path) -> str:
    try:
        # The hub's cache names a large file by its SHA-256, and links to it once it is whole.
        target = path.resolve()
        is_blob = (
            path.is_symlink() and target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name)
        )
        if is_blob and target.stat().st_mtime_ns <= path.lstat().st_mtime_ns:
            return target.name
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise KVPassError(f"cannot read {path}: {error.strerror}") from error


def _check_beside(index: Path, names: Any) -> None:
    if not isinstance(names, list) or not names:
        raise KVPassError(f"{index} is damaged: its list of files is missing")
    if outside := [name for name in names if not is_plain_name(name)]:
        raise KVPassError(f"{index} names {outside[0]!r:.80}, which is not a file beside it")


def _read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise KVPassError(f"{path} is damaged: {one_line(error)}") from error
    if not isinstance(values, dict):
        raise KVPassError(f"{path} is damaged: it must hold a JSON object")
    return values


def _weight_files(folder: Path) -> tuple[Path, ...]:
    """The files that transformers will load, and no others. They need not be there."""
    config = folder / "config.json"
    if config.is_file() and (name := read_json_object(config).get("transformers_weights")) is not None:
        _check_beside(config, [name])
    else:
        names = (each + ending for each in _WEIGHT_NAMES for ending in ("", _INDEX))
        name = next((each for each in names if (folder / each).is_file()), None)
    if name is None or not name.endswith(_INDEX) or not (folder / name).is_file():
        return () if name is None else (folder / name,)
    places = _read_object(folder / name).get("weight_map")
    shards = list(places.values()) if isinstance(places, dict) else []
    _check_beside(folder / name, shards)
    return tuple(folder / shard for shard in sorted(set(shards)))


def _check_weights(weight_files: tuple[Path, ...]) -> None:
    for path in weight_files:
        if not path.is_file():
            raise KVPassError(f"the weights in {path} are missing")
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise KVPassError(f"{path} is a Git LFS pointer; run `git lfs pull`")


def _check_side_files(folder: Path) -> None:
    """What transformers would pass over in silence, or read from beyond the files that are hashed."""
    ends = _read_object(path := folder / "generation_config.json").get("eos_token_id")
    if ends is not None and not all(
        type(each) is int for each in (ends if isinstance(ends, list) else [ends])
    ):
        raise KVPassError(f"eos_token_id in {path} must be a token id or a list of them, not {ends!r:.40}")
    if names := _read_object(path := folder / "tokenizer_config.json").get("fast_tokenizer_files"):
        _check_beside(path, names)
    if (folder / "adapter_config.json").exists() and importlib.util.find_spec("peft"):
        raise KVPassError(
            f"{folder} holds an adapter beside the model; merge it into the weights, or move it"
        )


def _download(hub_id: str, revision: str | None, is_trusted: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], revision: str | None) -> Path:
        with downloading(hub_id, revision):
            return Path(
                snapshot_download(hub_id, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
            )

    for name in _WEIGHT_NAMES:
        folder = fetch([*_TEXT_FILES, name.replace(".", "*."), *[_CODE_FILES] * is_trusted], revision)
        revision = folder.name  # the commit, in case the branch moves
        if weight_files := _weight_files(folder):
            break
    if unusual := [glob.escape(path.name) for path in weight_files if not path.exists()]:
        fetch(unusual, revision)
    return folder


def find_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    if not isinstance(trust_remote_code, bool):  # the text "no" would count as true
        raise KVPassError(f"trust_remote_code must be True or False, not {trust_remote_code!r}")
    if not isinstance(model, str | os.PathLike) or model == "":
        raise KVPassError(f"the model must be a hub id or a folder, not {model!r}")
    path = file_path(model, "the model")
    check_revision(model, revision, is_local=path.exists())
    if path.is_dir():
        name, folder = str(path.resolve()), path.resolve()
    elif not path.exists() and is_hub_id(model):
        folder = _download(str(model), revision, trust_remote_code)
        name, revision = str(model), folder.name
    else:
        raise KVPassError(f"{model} is neither a folder nor a hub id")
    if not (folder / "config.json").is_file():
        raise KVPassError(f"{model} holds no config.json")
    if not (weight_files := _weight_files(folder)):
        raise KVPassError(
            f"{model} holds no weights: no model.safetensors, pytorch_model.bin or index of shards"
        )
    _check_weights(weight_files)
    _check_side_files(folder)
    return Checkpoint(name, revision, folder, weight_files, trust_remote_code)
