"""Finds a model's config (a file, a folder or a hub id) and reads it however it was saved."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvpass.errors import KVPassError
from kvpass.hub import check_revision, downloading, files_on_hub, is_hub_id
from kvpass.paths import file_path
from kvpass.planning.adapter_config import ADAPTER_CONFIG, NO_ADAPTER
from kvpass.planning.config_classes import config_class, declared_types
from kvpass.planning.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH

# params.json is Meta's and Mistral's native format.
_FILE_NAMES = ("config.json", "params.json", ADAPTER_CONFIG)
# For keys that no config class gives a type: these are real numbers even when they happen to be whole.
_REAL_VALUED = re.compile(r"theta|(?<!share_)factor|scale|beta")
_GGUF_TAG = re.compile(r"gguf:[\w.-]+$|:(UD-)?([IT]?Q\d\w*|B?F16|F32)$", re.IGNORECASE)  # org/model:Q4_K_M
_WEIGHT_FILE = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")


def read_json_object(path: Path) -> dict[str, Any]:
    """A config as it is written, which takes no import of transformers."""
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_CONFIG_BYTES + 1), path)
    except OSError as error:
        raise KVPassError(f"cannot read {path}: {error.strerror}") from error


def read_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The config's JSON, with numbers in the types that transformers' config classes insist on."""
    config = _normalise_object(read_json_object(locate_config(model)), None, depth=1)
    if config.get("model_type") == "mistral" and config.get("layer_types"):
        config["model_type"] = "ministral"  # as AutoConfig does: Mistral's own code has one window for all
    return config


def locate_config(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise KVPassError(f"the model must be a hub id or a path, not {model!r}")
    if model == "":
        raise KVPassError("the model's name is empty; give a hub id, a folder or a config file")
    try:
        return _locate(model, revision)
    except (OSError, ValueError) as error:
        raise KVPassError(f"cannot read {model}: {getattr(error, 'strerror', None) or error}") from error


def locate_adapter_config(adapter: str | os.PathLike[str]) -> Path:
    path = file_path(adapter, "--adapter")
    found = (
        path / ADAPTER_CONFIG
        if path.exists() or not is_hub_id(adapter)
        else _download(str(adapter), None, [ADAPTER_CONFIG])
    )
    if not found.is_file():
        raise KVPassError(
            f"--adapter must be an adapter or {NO_ADAPTER}, and {adapter} holds no {ADAPTER_CONFIG}"
        )
    return found


def file_names(folder: Path) -> list[str]:
    """With GGUF files in its subfolders, where a repository keeps those that come in parts."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def refuse_gguf(model: object, names: Iterable[str]) -> None:
    """Call it with the files of a model that has no weights that we read."""
    if any(name.lower().endswith(".gguf") for name in names):
        raise KVPassError(
            f"{model} is in GGUF, llama.cpp's format, which kvpass does not read; "
            "give the model that it was made from, with --weights int4 or int8 for a small artifact"
        )


def refuse_gguf_file(path: Path) -> None:
    """Some programs store these under names with no ending, or name them by a repository and a tag."""
    if _GGUF_TAG.search(path.name) and not path.exists():
        refuse_gguf(path, [".gguf"])
    with suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        refuse_gguf(path, [".gguf" if file.read(4) == b"GGUF" else path.name])


def refuse_gguf_weights(model: str | os.PathLike[str], revision: str | None, config: Path) -> None:
    """For a folder or a hub id that has a config, but weights only in GGUF."""

    def has_weights(names: Iterable[str]) -> bool:
        return any(map(_WEIGHT_FILE.fullmatch, names))

    path = file_path(model, "the model")
    if path.is_file() or has_weights(names := file_names(config.parent)):
        return
    if not path.exists():
        with suppress(KVPassError):  # a plan needs only the config, which may be in the cache
            names = files_on_hub(str(model), revision)
    if not has_weights(names):
        refuse_gguf(model, names)


def _locate(model: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    check_revision(model, revision, is_local=path.exists())
    if path.is_dir():
        for name in _FILE_NAMES:
            if (path / name).is_file():
                return path / name
        refuse_gguf(model, file_names(path))
        raise KVPassError(f"{model} holds no config.json")
    refuse_gguf_file(path)
    if path.exists():
        return path
    if is_hub_id(model) and path.suffix != ".json":
        return _download(str(model), revision, _FILE_NAMES)
    raise KVPassError(f"{model} is not a file, a folder or a hub id")


def _download(hub_id: str, revision: str | None, names: Sequence[str]) -> Path:
    from huggingface_hub import errors, hf_hub_download

    download = hf_hub_download if revision is None else partial(hf_hub_download, revision=revision)
    for name in names:
        with downloading(hub_id, revision), suppress(errors.RemoteEntryNotFoundError):
            return Path(download(hub_id, name))
    refuse_gguf(hub_id, files_on_hub(hub_id, revision))
    raise KVPassError(f"found no {names[0]} for {hub_id}, neither locally nor on the hub")


def _parse(data: bytes, path: Path) -> dict[str, Any]:
    if path.suffix in (".safetensors", ".bin", ".pt", ".pth"):
        raise KVPassError(f"{path} holds weights; give the model's folder or its config.json")
    if len(data) > MAX_CONFIG_BYTES:
        raise KVPassError(f"{path} is too large for a config (over {MAX_CONFIG_BYTES >> 20} MiB)")
    if not data.strip():
        raise KVPassError(f"{path} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise KVPassError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    try:
        config = json.loads(data, object_pairs_hook=_json_object)  # detects a BOM, UTF-16 and UTF-32
    except UnicodeDecodeError as error:
        raise KVPassError(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start})") from error
    except RecursionError as error:
        raise _too_deep() from error
    except ValueError as error:
        raise KVPassError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise KVPassError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    return config


def _json_object(pairs: list[tuple[str, Any]]) -> Any:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise KVPassError(f"the config gives {key} twice, as {values[key]!r:.40} and as {value!r:.40}")
        values[key] = value
    if len(values) == 1 and values.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(values["__float__"])  # how transformers saves these
    return values


def _too_deep() -> KVPassError:
    return KVPassError(f"the config is nested more than {MAX_CONFIG_DEPTH} levels deep")


def _normalise_object(values: dict[str, Any], expected_class: Any, depth: int) -> dict[str, Any]:
    cls = config_class(values.get("model_type")) or expected_class
    types = declared_types(cls) if cls else {}
    nested_classes = getattr(cls, "sub_configs", {})
    return {
        key: _normalise(value, types.get(key) or _guess_type(key), nested_classes.get(key), depth)
        for key, value in values.items()
    }


def _guess_type(key: str) -> str:
    return "int | float" if _REAL_VALUED.search(key) else "int"


def _normalise(value: Any, declared: str, nested_class: Any, depth: int) -> Any:
    """JSON has one kind of number, so editors and scripts turn 32 into 32.0 and 1.0 into 1."""
    if depth > MAX_CONFIG_DEPTH:
        raise _too_deep()
    if isinstance(value, dict):
        return _normalise_object(value, nested_class, depth + 1)
    if isinstance(value, list):
        return [_normalise(item, declared, None, depth + 1) for item in value]
    if type(value) in (int, float) and abs(value) < 2**53 and value == int(value):
        if "float" not in declared:
            return int(value)
        if "int" not in declared:
            return float(value)
    return value
