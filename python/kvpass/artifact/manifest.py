"""manifest.json, and the names of the files beside it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from kvpass.artifact.checksum import checksum_of, file_checksum
from kvpass.artifact.format_1 import upgraded
from kvpass.artifact.manifest_parts import (
    Ascii,
    CacheTensor,
    Interface,
    Source,
    StateTensor,
    TargetDescription,
    TextSettings,
    Work,
)
from kvpass.artifact.replacement import read_lock
from kvpass.cache_spec import CHUNK_TOKENS, STATE_POOL, Pool
from kvpass.cache_types import AUTO, STORAGE, narrowest_type
from kvpass.errors import KVPassError

FORMAT = "kvpass-artifact"
FORMAT_VERSION = 2
DISTRIBUTED_VERSION = 3  # the same with a module for each rank, which a kvpass without ranks must refuse

MANIFEST_FILE = "manifest.json"
MODULE_FILE = "model.vmfb"
WEIGHTS_FILE = "model.irpa"
TOKENIZER_FILE = "tokenizer.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
IR_FILES = {"torch": "model.torch.mlir", "passes": "model.passes.mlir"}
IR_WEIGHTS_FILE = "model.mlir.irpa"  # for those, in a folder whose model.irpa is an artifact's

_MAX_BYTES = 2**28  # enough for the caches of the most layers on the most devices

PARAMETER_SCOPE = "model"
SIZES_PARAMETER = "cache.sizes"  # i64: the slots, the context, and each pool's pages
ENTRY_POINTS = {
    "forward": "(tokens, slots, indices, positions, rows: ?xi64) -> ?xVxf32",
    "forward_one": "(tokens, slots, indices, positions, rows: 1xi64) -> 1xVxf32",
    "forward_many": "(tokens, slots, indices, positions, rows: ?xi64) -> ?xVxf32",
    "embed": "(tokens: ?xi64) -> ?xExf32",
    "forward_embeddings": "(embeddings: ?xExf32, slots, indices, positions, rows: ?xi64) -> ?xVxf32",
    "cache_bytes": "() -> one integer per device",
    "read_pages": "(number, first, count: i64) -> those pages of that tensor of `caches` and `states`",
    "write_pages": "(number, first, count: i64, bytes: buffer)",
    "write_table": "(slot: i64, entries: ?xi32 for each device)",
    "run_initialize": "(ids: 1x?xi64) -> 1x1xi64",
    "run_forward": "(id: 1x1xi64) -> 1x1xi64",
    "get_seq_step": "() -> integer",
}


def source_of(module: Path) -> Path:
    """Where the IR is kept that a module was compiled from."""
    return module.with_suffix(".mlir.gz")


def is_plain_name(name: object) -> bool:
    """Whether it can only name a file directly inside a folder."""
    return isinstance(name, str) and name not in ("", "..") and "\0" not in name and Path(name).name == name


@dataclass(frozen=True)
class Manifest:
    hash: str
    source: Source
    options: dict[str, Any]
    original_kv_heads: int
    effective_kv_heads: int
    plan: dict[str, Any]
    interface: Interface
    entry_points: dict[str, str]
    target: TargetDescription
    text: TextSettings
    tool_versions: dict[str, str]
    files: dict[str, int]  # name: size
    caches: list[CacheTensor]
    pools: list[Pool]
    work: Work
    checksums: dict[str, str]  # of the files; `write` adds those that it lacks
    format_version: int = FORMAT_VERSION
    warnings: list[str] = field(default_factory=list)  # of the export, which are repeated when it is reused
    asked_activations: str = ""  # as given; `options` has what the export chose
    arithmetic: dict[str, str] = field(default_factory=dict)  # the inputs' type, for each kind of product
    states: list[StateTensor] = field(default_factory=list)
    compile_commands: dict[str, list[list[str]]] = field(default_factory=dict)  # a pipe, for each module
    changes: Ascii = ""  # a digest of any added passes and edited IR, which make it another model

    @cached_property
    def paged(self) -> list[CacheTensor | StateTensor]:
        """As the entry points number them."""
        return [*self.caches, *self.states]

    @property
    def kv_dtype(self) -> str:
        """The type of the cache, but for any layers that were kept wider."""
        return narrowest_type(self.options["kv_dtype"])

    @property
    def has_pages(self) -> bool:
        return self.format_version > 1

    @property
    def is_distributed(self) -> bool:
        return self.format_version == DISTRIBUTED_VERSION

    @property
    def shares(self) -> list[int]:
        """Of the devices' work."""
        given, devices = str(self.options.get("shares")).split(","), self.interface.devices
        is_given = len(given) == devices and all(each.isdecimal() and len(each) < 10 for each in given)
        return [int(each) for each in given] if is_given else [1] * devices

    @property
    def weight_bytes(self) -> int:
        """Of the text model, on all devices."""
        if self.is_distributed:
            return sum(size for name, size in self.files.items() if fnmatch(name, "rank*.irpa"))
        return self.files[WEIGHTS_FILE]

    @property
    def chunk_tokens(self) -> int:
        """The most in a call."""
        return CHUNK_TOKENS if self.has_pages else self.fixed_chunk_tokens

    @property
    def fixed_chunk_tokens(self) -> int:
        """The most in a call on the fixed page tables. More would overwrite ring rows that are in use."""
        return min(CHUNK_TOKENS, self.interface.ring_slack + 1) if self.interface.ring else CHUNK_TOKENS

    @property
    def page_bytes(self) -> list[list[int]]:
        """Of one page of each pool, on each device."""
        sizes = [[0] * self.interface.devices for _ in self.pools]
        for each in self.paged:
            sizes[each.pool][each.device] += each.byte_size
        return sizes

    def write(self, folder: Path) -> None:
        values = {"format": FORMAT, "format_version": self.format_version, **asdict(self)}
        values["checksums"] = {
            name: self.checksums.get(name) or file_checksum(folder / name, by_pages=name.endswith(".irpa"))
            for name in self.files
        }
        values["layout_checksum"] = _layout_checksum(values)
        (folder / MANIFEST_FILE).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _layout_checksum(values: dict[str, Any]) -> str:
    """Of the numbers that the runtime cannot check. The context is left out: the module enforces it."""
    trusted = [
        values["interface"] | {"context": 0},
        values["caches"],
        *([values["pools"], values["format_version"]] if "pools" in values else []),
        *values.get("states", []),
    ]
    return checksum_of(json.dumps(trusted, sort_keys=True).encode())


class _NeededOptions(msgspec.Struct):
    weights: Ascii
    kv_dtype: str


def _read_json(folder: Path) -> Any:
    path = folder / MANIFEST_FILE
    if path.stat().st_size > _MAX_BYTES or not path.is_file():  # a pipe would never end
        raise ValueError("it is too large, or not a file")
    return json.loads(path.read_bytes())


def is_artifact(folder: Path) -> bool:
    """Of any format version."""
    try:
        values = _read_json(folder)
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(values, dict) and values.get("format") == FORMAT


def listed_files(folder: Path) -> set[str]:
    """The names that an artifact's manifest lists, even one with other faults."""
    files = _read_json(folder).get("files") if is_artifact(folder) else None
    return set(filter(is_plain_name, files)) if isinstance(files, dict) else set()


def _check_caches(caches: list[CacheTensor], devices: int) -> None:
    layers = [each.layer for each in caches]
    if not layers or layers != sorted(layers) or set(layers) != set(range(len(set(layers)))):
        raise ValueError("the caches' layers are not in order")
    for each in caches:
        if each.device >= devices or each.token_part >= each.token_parts or each.dtype not in STORAGE:
            raise ValueError(f"a cache of layer {each.layer} is impossible")


def _check_state(state: StateTensor, manifest: Manifest) -> None:
    is_placed = state.device < manifest.interface.devices and manifest.pools[state.pool :] == [STATE_POOL]
    is_shaped = 0 <= state.axis < len(state.shape) and min(state.shape) > 0
    if not (
        is_placed and is_shaped and sum(stop - start for start, stop in state.held) == state.shape[state.axis]
    ):
        raise ValueError(f"the state of layer {state.layer} is impossible")


def _check_values(manifest: Manifest) -> None:
    """What the types of single fields cannot say."""
    if msgspec.convert(manifest.options, _NeededOptions).kv_dtype not in (AUTO, *STORAGE):
        raise ValueError("kv_dtype is unknown")
    _check_caches(manifest.caches, manifest.interface.devices)
    if {each.pool for each in manifest.paged} != set(range(len(manifest.pools))) or any(
        pool.page_tokens < 1 or pool.window < pool.chunked
        for pool in manifest.pools[: -1 if manifest.states else None]
    ):
        raise ValueError("its pools are impossible")
    for state in manifest.states:
        _check_state(state, manifest)
    if outside := [name for name in manifest.files if not is_plain_name(name)]:
        raise ValueError(f"{outside[0]!r:.60} is not a file beside it")
    if set(manifest.checksums) != set(manifest.files):
        raise ValueError("its files and its checksums are not the same")


def _parse(folder: Path) -> Manifest:
    values = _read_json(folder)
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise KVPassError(f"{folder} is not a kvpass artifact")
    has_ranks = isinstance(options := values.get("options"), dict) and options.get("distributed") is True
    newest = DISTRIBUTED_VERSION if has_ranks else FORMAT_VERSION
    if type(version := values.get("format_version")) is not int:
        raise ValueError("format_version is missing or of the wrong type")
    if version > newest:
        raise KVPassError(f"{folder} has format version {version}, which needs a newer kvpass")
    manifest = msgspec.convert(values if "pools" in values else upgraded(values), Manifest)
    _check_values(manifest)
    if values.get("layout_checksum") != _layout_checksum(values):
        raise ValueError("its interface or caches are not as they were exported")
    return manifest


@contextmanager
def reading(folder: Path) -> Iterator[Manifest]:
    """The artifact's manifest. No export replaces its files until the block ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(read_lock(folder))
            manifest = _parse(folder)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise KVPassError(f"{folder} is not a kvpass artifact: it has no {MANIFEST_FILE}") from error
        except OSError as error:
            raise KVPassError(f"cannot read {folder}: {error.strerror or error}") from error
        except (ValueError, RecursionError) as error:
            first = "" if is_artifact(folder) else "delete the folder and "
            raise KVPassError(
                f"{folder / MANIFEST_FILE} is damaged ({error}); {first}export the model again"
            ) from error
        yield manifest


def read_manifest(folder: Path) -> Manifest:
    with reading(folder) as manifest:
        return manifest
