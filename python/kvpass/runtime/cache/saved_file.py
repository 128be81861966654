"""A sequence's cache as a safetensors file. docs/generation.md describes the format."""

from pathlib import Path
from zlib import crc32

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.artifact.replacement import replacing
from kvpass.cache_types import STORAGE, decode, encode
from kvpass.errors import KVPassError
from kvpass.runtime.cache.cache import Cache
from kvpass.runtime.cache.history import HostCopy
from kvpass.runtime.device.sizes import way_to_more_context

FORMAT = "kvpass-cache"
FORMAT_VERSION = 1

_MISMATCHES = {
    "model": "is from another model",
    "weights": "is from an export with other --weights",
    "kv_dtype": "is from an export with another --kv-dtype",
}

Tensors = dict[str, np.ndarray]


def _provenance(manifest: Manifest) -> dict[str, str]:
    """What keys and values depend on, besides the tokens."""
    weights = manifest.options["weights"]
    return {
        "model": manifest.source.identity + manifest.changes,
        "weights": "checkpoint" if weights == "f32" else weights,  # widening changes no number
        "kv_dtype": manifest.kv_dtype,
    }


def _checksum(tensors: Tensors) -> str:
    total = 0
    for name in sorted(tensors):
        total = crc32(tensors[name].data, total)
    return str(total)


def _is_cache_file(path: Path) -> bool:
    import safetensors  # here, as most runs save no cache

    try:
        with safetensors.safe_open(path, "numpy") as file:
            return bool((file.metadata() or {}).get("format") == FORMAT)
    except safetensors.SafetensorError:
        with path.open("rb") as damaged:
            return f'"{FORMAT}"'.encode() in damaged.read(1024)


def _write_whole(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    import safetensors.numpy

    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_cache_file(path))):
            raise KVPassError(f"{path} exists and is not a saved cache; give another name")
        with replacing(path) as new:
            new.touch()
            mode = (path if path.exists() else new).stat().st_mode  # safetensors ignores the umask
            safetensors.numpy.save_file(tensors, new, metadata)
            new.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise KVPassError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def save_cache(copy: HostCopy, manifest: Manifest, path: Path) -> None:
    tensors = {
        "tokens": np.array(copy.tokens, np.int64),
        "floor": np.array([copy.min_rollback_length], np.int64),
    }
    for layer, rows in enumerate(copy.layers):
        tensors |= {f"layers.{layer}.{part}": array for part, array in rows.items()}
    for length, arrays in copy.states.items():
        tensors |= {f"states.{length}.{layer}": array for layer, array in enumerate(arrays)}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "crc32": _checksum(tensors)}
    _write_whole(path, tensors, metadata | _provenance(manifest))


def _read(path: Path, manifest: Manifest) -> Tensors:
    import safetensors

    try:
        if not path.is_file():
            raise KVPassError(f"cannot read {path}: there is no such file")
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise KVPassError(f"{path} is not a saved cache")
            if (version := int(metadata.get("format_version", ""))) > FORMAT_VERSION:
                raise KVPassError(f"{path} has format version {version}, which needs a newer kvpass")
            for key, own in _provenance(manifest).items():
                if metadata.get(key) != own:
                    raise KVPassError(f"{path} {_MISMATCHES[key]}; delete it, or give another name")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise KVPassError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise KVPassError(f"{path} is damaged, or not a saved cache ({error})") from error
    if _checksum(tensors) != metadata.get("crc32") or not {"tokens", "floor"} <= set(tensors):
        raise KVPassError(f"{path} is damaged: its checksum is wrong; delete it")
    return tensors


def _converted(saved: np.ndarray, dtype: str, path: Path) -> np.ndarray:
    """Another export of the model may have chosen another type for this layer."""
    stored = saved if saved.dtype == STORAGE[dtype] else encode(decode(saved), dtype)
    if not np.isfinite(decode(stored)).all():
        raise KVPassError(f"{path} holds keys or values that overflow {dtype}; delete it")
    return stored


def _states(cache: Cache, tensors: Tensors, path: Path) -> dict[int, list[np.ndarray]]:
    shapes, states = cache.store.state_shapes, {}
    for length in {name.split(".")[1] for name in tensors if name.startswith("states.")}:
        found = [tensors.get(f"states.{length}.{layer}", np.empty(0)) for layer in range(len(shapes))]
        is_within = length.isdecimal() and 0 < int(length) <= len(tensors["tokens"])
        if not (
            is_within
            and shapes
            and [(each.shape, each.dtype) for each in found] == [(each, np.float32) for each in shapes]
        ):
            raise KVPassError(f"{path} does not have the shapes of this model's recurrent state; delete it")
        states[int(length)] = found
    return states


def read_cache(cache: Cache, path: Path) -> HostCopy:
    store, tensors, layers = cache.store, _read(path, cache.manifest), []
    tokens = tensors["tokens"].tolist()
    if len(tokens) > cache.context:
        raise KVPassError(
            f"{path} holds {len(tokens)} tokens, more than the context; "
            + way_to_more_context(cache.manifest, cache.context)
        )
    for layer in store.layers:
        rows = {
            name.split(".")[2]: _converted(each, store.dtype(layer), path)
            for name, each in tensors.items()
            if name.startswith(f"layers.{layer}.")
        }
        count = min(rows["keys"].shape[1], len(tokens)) if "keys" in rows else 0
        if {part: each.shape for part, each in rows.items()} != store.shapes(layer, count):
            raise KVPassError(f"{path} does not have the shapes of this model's layer {layer}; delete it")
        layers.append(rows)
    return HostCopy(tokens, int(tensors["floor"][0]), layers, states=_states(cache, tensors, path))
