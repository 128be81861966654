"""Finds a model's files, and an adapter's, in a folder or on the hub. Needs no torch."""

import glob
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvpass.artifact.manifest import is_plain_name
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import CODE_FILES, TEXT_FILES, Checkpoint, ModelFiles, read_side_file
from kvpass.hub import check_revision, download, files_on_hub, is_hub_id
from kvpass.paths import file_path
from kvpass.planning.adapter_config import (
    ADAPTER_CONFIG,
    NO_ADAPTER,
    ambiguous_adapter,
    base_of,
    check_mergeable,
)
from kvpass.planning.config_file import file_names, read_json_object, refuse_gguf, refuse_gguf_file

_INDEX = ".index.json"
# In order of preference.
_WEIGHT_NAMES = [
    name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", _INDEX)
]
_ADAPTER_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
# If one of these failed to download, the model would still load, and behave differently.
_NEEDED_FILES = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG, "chat_template.*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def _check_plain_names(index: Path, names: Any) -> None:
    if not isinstance(names, list) or not names:
        raise KVPassError(f"{index} is damaged: its list of files is missing")
    if outside := [name for name in names if not is_plain_name(name)]:
        raise KVPassError(f"{index} names {outside[0]!r:.80}, which is not a file beside it")


def _weight_files(folder: Path, names: Collection[str]) -> tuple[Path, ...]:
    """The files that transformers will load, and no others. They need not be there."""
    config = folder / "config.json"
    if config.is_file() and (name := read_json_object(config).get("transformers_weights")) is not None:
        _check_plain_names(config, [name])
    else:
        name = next((each for each in _WEIGHT_NAMES if each in names), None)
    if name is None or not name.endswith(_INDEX) or not (folder / name).is_file():
        return () if name is None else (folder / name,)
    weight_map = read_side_file(folder / name).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    _check_plain_names(folder / name, shards)
    return tuple(folder / shard for shard in sorted(set(shards)))


def _adapter_weight_files(folder: Path, names: Collection[str]) -> tuple[Path, ...]:
    return tuple(folder / name for name in _ADAPTER_WEIGHT_NAMES if name in names)[:1]


def _check_side_files(folder: Path) -> None:
    """Refuses settings that transformers would silently ignore, or that name files which are not hashed."""
    ends = read_side_file(path := folder / "generation_config.json").get("eos_token_id")
    if ends is not None and not all(
        type(each) is int for each in (ends if isinstance(ends, list) else [ends])
    ):
        raise KVPassError(f"eos_token_id in {path} must be a token id or a list of them, not {ends!r:.40}")
    if names := read_side_file(path := folder / "tokenizer_config.json").get("fast_tokenizer_files"):
        _check_plain_names(path, names)


@dataclass(frozen=True)
class _Location:
    """A folder, or a commit on the hub whose small files have been downloaded."""

    name: str
    revision: str | None
    folder: Path

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    def weights(self, choose: Callable[[Path, Collection[str]], tuple[Path, ...]]) -> tuple[Path, ...]:
        """The weight files, which may not have been downloaded yet."""
        names = file_names(self.folder)
        chosen = choose(self.folder, names)
        is_here = chosen and all(path.exists() for path in chosen)
        if self.revision is not None and not is_here:
            chosen = choose(self.folder, names := files_on_hub(self.name, self.revision))
        if not chosen and not self.has_adapter:
            refuse_gguf(self.name, names)
        return chosen


def _locate(model: object, revision: str | None, is_trusted: bool, what: str) -> _Location:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise KVPassError(f"{what} must be a hub id or a folder, not {model!r}")
    path = file_path(model, what)
    check_revision(model, revision, is_local=path.exists())
    if not path.is_dir():
        refuse_gguf_file(path)
    if path.is_dir():
        location = _Location(str(path.resolve()), None, path.resolve())
    elif not path.exists() and is_hub_id(model):
        folder = download(str(model), revision, [*TEXT_FILES, *[CODE_FILES] * is_trusted], _NEEDED_FILES)
        location = _Location(str(model), folder.name, folder)  # the commit, in case the branch moves
    else:
        raise KVPassError(f"{model} is neither a folder nor a hub id")
    _check_side_files(location.folder)
    return location


def _adapter_in(location: _Location) -> ModelFiles:
    if not location.has_adapter:
        raise KVPassError(
            f"--adapter must be an adapter or {NO_ADAPTER}, and {location.name} holds no {ADAPTER_CONFIG}"
        )
    check_mergeable(read_side_file(location.folder / ADAPTER_CONFIG), location.name)
    if not (weight_files := location.weights(_adapter_weight_files)):
        raise KVPassError(f"{location.name} holds no {' or '.join(_ADAPTER_WEIGHT_NAMES)}")
    return ModelFiles(location.name, location.revision, location.folder, weight_files)


def _is_adapter_alone(location: _Location) -> bool:
    return location.has_adapter and not (
        (location.folder / "config.json").exists() and location.weights(_weight_files)
    )


def _fetch_weights(files: ModelFiles) -> None:
    if files.revision and (
        missing := [glob.escape(path.name) for path in files.weight_files if not path.exists()]
    ):
        download(files.name, files.revision, missing)
    for path in files.weight_files:
        if not path.is_file():
            raise KVPassError(f"the weights in {path} are missing")
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise KVPassError(f"{path} is a Git LFS pointer; run `git lfs pull`")


def find_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: str | os.PathLike[str] | None = None,
    before_download: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> Checkpoint:
    """`before_download` may refuse the model while it has all but its weights."""
    if not isinstance(trust_remote_code, bool):  # the text "no" would count as true
        raise KVPassError(f"trust_remote_code must be True or False, not {trust_remote_code!r}")
    location, merged = _locate(model, revision, trust_remote_code, "the model"), None
    if is_adapter := _is_adapter_alone(location):
        if adapter is not None:
            raise KVPassError(f"{model} is an adapter itself; with --adapter, give a base model")
        merged, base = _adapter_in(location), base_of(read_side_file(location.folder / ADAPTER_CONFIG), model)
        location = _locate(*base, trust_remote_code, "the adapter's base model")
    elif adapter not in (None, NO_ADAPTER):
        merged = _adapter_in(_locate(adapter, None, trust_remote_code, "--adapter"))
    if location.has_adapter and adapter is None:
        if merged:
            raise KVPassError(
                f"{location.name}, the base of {model}, holds an adapter too; give it with --adapter {model}"
            )
        raise ambiguous_adapter(model)
    weight_files = location.weights(_weight_files)
    if not (location.folder / "config.json").is_file():
        raise KVPassError(f"{location.name} holds no config.json")
    if not weight_files:
        raise KVPassError(
            f"{location.name} holds no weights: no model.safetensors, pytorch_model.bin or index of shards"
        )
    checkpoint = Checkpoint(
        location.name, location.revision, location.folder, weight_files, trust_remote_code, merged, is_adapter
    )
    if location.revision and not all(path.exists() for path in weight_files):
        before_download(checkpoint)
    for files in filter(None, [merged, checkpoint]):
        _fetch_weights(files)
    return checkpoint
