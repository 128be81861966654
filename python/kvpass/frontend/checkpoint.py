"""Finds a model's files, and tells one checkpoint from another. Needs no torch."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvpass.errors import KVPassError
from kvpass.planning.config_file import read_config

_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_CODE_FILES = "*.py"
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class Checkpoint:
    name: str  # what finds it again: a hub id or an absolute path
    revision: str | None  # the hub's commit
    folder: Path
    weight_files: tuple[Path, ...]
    is_trusted: bool = False

    @cached_property
    def has_own_code(self) -> bool:
        classes = read_config(self.folder).get("auto_map")
        return isinstance(classes, dict) and "AutoModelForCausalLM" in classes

    @property
    def runs_own_code(self) -> bool:
        return self.is_trusted and self.has_own_code

    def identity(self) -> str:
        """A digest of the weights, the config, the tokenizer and any code that is run."""
        patterns = (*_TEXT_FILES, _CODE_FILES) if self.runs_own_code else _TEXT_FILES
        texts = [path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()]
        digests = [(path.name, _digest(path)) for path in sorted([*self.weight_files, *texts])]
        return hashlib.sha256(repr(digests).encode()).hexdigest()


def _digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names large files by their SHA-256
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise KVPassError(f"cannot read {path}: {error.strerror}") from error


def _weight_files(folder: Path) -> tuple[Path, ...]:
    """The files that transformers will load, and no others."""
    for name in _WEIGHT_NAMES:
        if (folder / name).is_file():
            return (folder / name,)
        if (index := folder / f"{name}.index.json").is_file():
            try:
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                outside = [shard for shard in shards if Path(shard).name != shard]
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise KVPassError(f"{index} is damaged: {error!r}") from error
            if outside:
                raise KVPassError(f"{index} names {outside[0]}, which is not a file beside it")
            return tuple(folder / shard for shard in shards)
    return ()


def _download(hub_id: str, revision: str | None, is_trusted: bool) -> Path:
    from huggingface_hub import snapshot_download

    for name in _WEIGHT_NAMES:
        wanted = [*_TEXT_FILES, name.replace(".", "*."), *[_CODE_FILES] * is_trusted]
        try:
            folder = Path(
                snapshot_download(hub_id, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
            )
        except Exception as error:  # the client lets its HTTP library's errors through
            reason = str(error).partition("\n")[0]
            raise KVPassError(f"{hub_id} is no folder, and the hub did not deliver it: {reason}") from error
        if _weight_files(folder):
            break
    return folder


def find_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    if not isinstance(trust_remote_code, bool):  # the text "no" would count as true
        raise KVPassError(f"trust_remote_code must be True or False, not {trust_remote_code!r}")
    if not isinstance(model, str | os.PathLike) or model == "":
        raise KVPassError(f"the model must be a hub id or a folder, not {model!r}")
    path = Path(model).expanduser()
    if path.is_dir():
        name, revision, folder = str(path.resolve()), None, path.resolve()
    elif isinstance(model, str) and not path.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        folder = _download(model, revision, trust_remote_code)
        name, revision = model, folder.name
    else:
        raise KVPassError(f"{model} is neither a folder nor a hub id")
    if not (folder / "config.json").is_file():
        raise KVPassError(f"{model} holds no config.json")
    if not (weight_files := _weight_files(folder)):
        raise KVPassError(
            f"{model} holds no weights: no model.safetensors, pytorch_model.bin or index of shards"
        )
    return Checkpoint(name, revision, folder, weight_files, trust_remote_code)
