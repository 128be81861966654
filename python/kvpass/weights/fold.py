"""Replaces each expression of weights alone by one parameter, and stores its value.

    %w = kvpass.parameter {key = "k_proj.weight", stored = "bf16"}       %p = kvpass.parameter : bf16
    %s = index_select %w, rows                                     =>    %s = to.dtype %p : f32

Equal expressions share a parameter, so tied weights are stored once. A quantised weight that no kernel
took becomes a few parameters, and the ops that unpack them.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from iree.compiler import ir
from tqdm import tqdm

from kvpass.ir.builder import DEVICE, Builder
from kvpass.ir.evaluate import evaluate, torch_dtype
from kvpass.ir.graph import ancestors, functions, name_of, ops_in, producer, users
from kvpass.ir.parameters import PARAMETER, build_parameter, key_of, stored_dtype
from kvpass.ir.ranks import RANK
from kvpass.ir.tensors import TensorType, carries_tokens, is_tensor, shape_of, type_of
from kvpass.ir.unpacking import build_unpacking, part_types, parts_of
from kvpass.quantisation.config import CODE_BITS
from kvpass.quantisation.packing import Arrangement, arrange, as_matrices
from kvpass.quantisation.tensor import plain
from kvpass.weights.archive import ArchiveWriter

log = logging.getLogger(__name__)


def _fingerprints(function: ir.Operation) -> dict[ir.Value, str]:
    """For each constant value, a digest of how it is computed."""
    found: dict[ir.Value, str] = {}
    for op in ops_in(function):
        is_static = op.name.startswith("torch.") and not any(map(carries_tokens, op.results))
        if is_static and all(operand in found for operand in op.operands):
            attributes = sorted((name, str(op.attributes[name])) for name in op.attributes if name != DEVICE)
            recipe = (op.name, attributes, [found[operand] for operand in op.operands])
            for number, result in enumerate(op.results):
                found[result] = hashlib.sha256(repr((recipe, number, str(result.type))).encode()).hexdigest()
    return found


def _is_root(value: ir.Value, constants: dict[ir.Value, str]) -> bool:
    """Whether it is a tensor that a non-constant op uses, directly or in a list."""

    def is_needed(each: ir.Value) -> bool:
        return any(
            not user.results
            or user.results[0] not in constants
            or (not is_tensor(user.results[0]) and is_needed(user.results[0]))
            for user in users(each)
        )

    return is_tensor(value) and is_needed(value)


def _narrowest_type(value: ir.Value) -> TensorType:
    tensor = type_of(value)
    is_f32_matrix = tensor.rank > 1 and tensor.dtype == "f32"
    dtype = stored_dtype(value) if is_f32_matrix else tensor.dtype
    return tensor if dtype in CODE_BITS else TensorType(tensor.shape, dtype)


def _readable_key(value: ir.Value, fingerprint: str) -> str:
    sources = sorted(key_of(op) for op in ancestors([value]) if name_of(op) == PARAMETER)
    # IREE prints a parameter's key without escaping it, and parses that again.
    name = re.sub(r"[^A-Za-z0-9_.]", "_", sources[0] if sources else "constant")
    return f"{name}.{fingerprint[:12]}"


def constant_roots(among: list[ir.Operation]) -> dict[str, list[ir.Value]]:
    """The values that become parameters, by key."""
    roots: dict[str, list[ir.Value]] = {}
    for function in among:
        constants = _fingerprints(function)
        for value, fingerprint in constants.items():
            # Masks and plain scalars stay: the archive has no type for bits, and IREE inlines scalars.
            is_scalar = name_of(producer(value)) == "vtensor.literal" and not type_of(value).shape
            if _is_root(value, constants) and type_of(value).dtype != "i1" and not is_scalar:
                roots.setdefault(_readable_key(value, fingerprint), []).append(value)
    return roots


def _numbered(roots: dict[str, list[ir.Value]]) -> dict[str, list[ir.Value]]:
    """Keys that do not tell which rows a rank has, so that equal ranks get equal modules."""
    return {
        f"{key.rpartition('.')[0]}.{number}": values for number, (key, values) in enumerate(roots.items())
    }


def _results_in(module: ir.Operation) -> list[ir.Value]:
    return [result for function in functions(module) for op in ops_in(function) for result in op.results]


@dataclass(frozen=True)
class _Folded:
    value: ir.Value
    owner: ir.Operation  # keeps the value alive
    arrangement: Arrangement | None
    types: dict[str, TensorType]


@dataclass(frozen=True)
class FoldWeights:
    """The values are computed only by `write_archive`, so that the module can be compiled meanwhile."""

    name: ClassVar[str] = "fold-weights"
    read_parameter: Callable[[str], torch.Tensor]
    keeps_narrow: bool = True  # whether generated code may be given 16-bit weights to widen
    _folded: dict[str, _Folded] = field(default_factory=dict, init=False)

    def run(self, module: ir.Operation) -> None:
        roots, unfolded = constant_roots(functions(module)), module.clone(ip=False).operation
        if RANK in module.attributes:
            roots = _numbered(roots)
        clones = dict(zip(_results_in(module), _results_in(unfolded), strict=True))
        for key, (first, *_) in roots.items():
            found = self._arrangement(first)
            self._folded[key] = _Folded(clones[first], unfolded, found, self._types(first, found))
        for key, values in roots.items():
            for value in values:
                builder, found = Builder(producer(value)), self._folded[key].arrangement
                loaded = {
                    part: build_parameter(builder, key + part, each)
                    for part, each in self._folded[key].types.items()
                }
                whole = build_unpacking(builder, shape_of(value), found, loaded) if found else loaded[""]
                value.replace_all_uses_with(builder.convert(whole, type_of(value).dtype))
        sizes = self._sizes()
        log.debug("%s: %d tensors, %s bytes", self.name, len(sizes), f"{sum(sizes.values()):,}")

    def write_archive(self, path: Path, others: Mapping[str, bytes] | None = None) -> None:
        others = others or {}
        hides_bar = None if log.isEnabledFor(logging.INFO) else True  # None: unless on a terminal
        with ArchiveWriter(path, self._sizes() | {key: len(data) for key, data in others.items()}) as writer:
            for key, data in others.items():
                writer.write(key, memoryview(data))
            for key, folded in tqdm(self._folded.items(), "weights", leave=False, disable=hides_bar):
                tensor = evaluate(folded.value, read_parameter=self.read_parameter)
                assert tensor.shape == shape_of(folded.value), key
                parts = parts_of(tensor, folded.arrangement) if folded.arrangement else {"": plain(tensor)}
                for part, each in folded.types.items():
                    stored = parts[part].to(torch_dtype(each.dtype)).reshape(-1).contiguous()
                    writer.write(key + part, stored.view(torch.uint8).numpy().data)

    def _sizes(self) -> dict[str, int]:
        return {
            key + part: each.byte_size
            for key, folded in self._folded.items()
            for part, each in folded.types.items()
        }

    def _arrangement(self, value: ir.Value) -> Arrangement | None:
        if type_of(value).rank < 2 or stored_dtype(value) not in CODE_BITS:
            return None
        return arrange(as_matrices(evaluate(value, read_parameter=self.read_parameter)))

    def _types(self, value: ir.Value, arrangement: Arrangement | None) -> dict[str, TensorType]:
        """The type of each parameter that stores the value, by the suffix of its key."""
        if arrangement:
            return part_types(shape_of(value), arrangement, self.keeps_narrow)
        return {"": _narrowest_type(value) if self.keeps_narrow else type_of(value)}
