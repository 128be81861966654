"""How weights are quantised: by `--weights`, or as a checkpoint's `quantization_config` says."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvpass.errors import KVPassError
from kvpass.quantisation.module_targets import ModuleTargets, is_valid_target, target_within

WEIGHT_TYPES = ("checkpoint", "f32", "f16", "bf16", "int8", "int4")
PANEL = 32  # the rows that are packed together
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8, "fp4": 4}
ZERO_STEPS = {"int4": 16, "int8": 1}  # a zero point is a byte, in units of 1 / this of a code
MX_GROUP = 32
CONFIG_KEY = "quantization_config"

_SUPPORTED = "kvpass reads AWQ (GEMM), GPTQ and compressed-tensors in 4 and 8 bits, FP8 and MXFP4"
_COMPRESSED_CODES = {"int4": "int4", "int8": "int8", "float8": "fp8", "float4": "fp4"}
_COMPRESSED_FORMATS = (
    *(f"{each}-quantized" for each in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
)
_AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


@dataclass(frozen=True)
class Quantisation:
    codes: str
    group: int  # the columns that share a scale; 0 is all
    has_zeros: bool
    block_rows: int = 1  # the rows that share a scale; 0 is all
    is_reordered: bool = False  # a group's columns are not neighbours, and only g_idx says which they are
    scale_bits: int = 16
    targets: tuple[str, ...] = field(default=("Linear",), hash=False)  # the checkpoint's modules that use it

    @property
    def bits_per_weight(self) -> float:
        """As the artifact stores it: a group has at most 256 columns."""
        return CODE_BITS[self.codes] + (self.scale_bits + 8 * self.has_zeros) / min(self.group or 256, 256)


@dataclass(frozen=True)
class QuantisationConfig:
    packing: str  # awq, gptq, gptq_v2, fp8, mxfp4 or compressed-tensors
    schemes: tuple[Quantisation, ...]
    ignore: tuple[str, ...]

    def scheme_for(self, name: str, classes: Collection[str] = ()) -> Quantisation | None:
        """Of the module with that name, which is an instance of those classes."""
        by_target, targets, ignored = self._matchers
        target = targets.best(name, classes)
        return None if target is None or ignored.best(name, classes) else by_target[target]

    @cached_property
    def _matchers(self) -> tuple[dict[str, Quantisation], ModuleTargets, ModuleTargets]:
        by_target = {target: each for each in self.schemes for target in each.targets}
        return by_target, ModuleTargets(by_target), ModuleTargets(self.ignore)


# Of the projections. The embedding and the output head, which 4 bits harm most, are int8 under both.
AT_EXPORT = {"int8": Quantisation("int8", 64, False), "int4": Quantisation("int4", 32, True)}


def _refusal(what: str) -> KVPassError:
    way_out = f"{_SUPPORTED}, or export the original model with --weights int4"
    return KVPassError(f"{' '.join(what.split()):.200} is not supported; {way_out}")


def _size(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not (0 < value < 2**31 or value == -1):
        raise KVPassError(f"quantization_config has {name} {value!r:.40}, which is no size")
    return max(value, 0)


def _texts(values: Mapping[str, Any], key: str) -> tuple[str, ...]:
    listed = values.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise KVPassError(f"quantization_config has {key} {listed!r:.40}, which is no list of names")
    return tuple(listed)


def _targets(values: Mapping[str, Any], key: str) -> tuple[str, ...]:
    for target in (targets := _texts(values, key)):
        if not is_valid_target(target):
            raise KVPassError(
                f"quantization_config has {target!r:.80} in {key}, which is no regular expression"
            )
    return targets


def _one_scheme(values: Mapping[str, Any], packing: str, scheme: Quantisation) -> QuantisationConfig:
    """These formats leave out the output head, and any module with one of some names in its path."""
    lists = (values.get(key) for key in ("modules_to_not_convert", "ignored_layers"))
    names = [name for each in lists if isinstance(each, list) for name in each if isinstance(name, str)]
    names += ["gate", "router", *([] if values.get("lm_head") is True else ["lm_head", "embed_out"])]
    return QuantisationConfig(packing, (scheme,), tuple(map(target_within, names)))


def _block(block: object) -> tuple[int, int]:
    if block is not None and not (isinstance(block, list) and len(block) == 2):
        raise KVPassError(f"quantization_config has blocks of {block!r:.40}, and not of two sizes")
    rows, columns = (_size(each, "a block size of") for each in block or (-1, -1))
    return rows, columns


def _integer_scheme(values: Mapping[str, Any], packing: str) -> Quantisation:
    name, bits = packing.removesuffix("_v2").upper(), values.get("bits", values.get("w_bit"))
    if bits not in ((4,) if packing == "awq" else (4, 8)):
        raise _refusal(f"{name} with {bits!r} bits")
    if (words := values.get("pack_dtype", "int32")) != "int32":
        raise _refusal(f"{name} packed in {words}")
    group = _size(values.get("group_size", values.get("q_group_size", 128)), "group_size")
    is_symmetric = values.get("sym", packing != "awq") is True
    is_reordered = values.get("desc_act") is True and not values.get("static_groups")
    return Quantisation(f"int{bits:.0f}", group, not is_symmetric, is_reordered=is_reordered)


def _overrides(values: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Targets with settings of their own: GPTQModel's `dynamic`, and auto-round's `extra_config`."""
    for key in ("dynamic", "extra_config"):
        for name, own in listed.items() if isinstance(listed := values.get(key), dict) else ():
            is_name = key == "extra_config" and re.fullmatch(r"[\w.]+", name)
            target = target_within(name) if is_name else "re:" + re.sub("^[+-]:", "", name)
            if isinstance(own, dict) and is_valid_target(target):
                yield target, {"bits": 16} if name.startswith("-:") else own


def _integers(values: Mapping[str, Any], packing: str) -> QuantisationConfig:
    """Only a plan needs the overrides. An export goes by each weight's own shapes, and refuses by those."""
    config = _one_scheme(values, packing, _integer_scheme(values, packing))
    schemes, ignore = list(config.schemes), list(config.ignore)
    for target, own in _overrides(values):
        if own.get("bits") in (16, 32):
            ignore.append(target)
        else:
            with suppress(KVPassError):
                schemes.append(replace(_integer_scheme({**values, **own}, packing), targets=(target,)))
    return QuantisationConfig(packing, tuple(schemes), tuple(ignore))


def _compressed_scheme(weights: Mapping[str, Any], targets: tuple[str, ...]) -> Quantisation:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}".lower()
    has_zeros = weights.get("symmetric") is False
    if kind not in _COMPRESSED_CODES or (has_zeros and kind.startswith("float")):
        raise _refusal(f"compressed-tensors' {'asymmetric ' * (kind in _COMPRESSED_CODES)}{kind}")
    size = weights.get("group_size")
    strategy = str(weights.get("strategy") or ("tensor" if size is None else "group")).lower()
    by_group = [1, size]
    blocks = {"tensor": None, "channel": [1, -1], "group": by_group, "tensor_group": by_group}
    blocks["block"] = weights.get("block_structure")
    if strategy not in blocks:
        raise _refusal(f"compressed-tensors' {kind} with a scale for each {strategy}")
    (rows, group), codes = _block(blocks[strategy]), _COMPRESSED_CODES[kind]
    is_mx = str(weights.get("scale_dtype")).endswith("uint8") or (codes, strategy) == ("fp4", "group")
    scale_bits = 32 if strategy == "tensor_group" else 8 if is_mx else 16
    order = weights.get("actorder")  # "weight" and "static" leave the columns in their places
    is_reordered = order is True or str(order).lower() in ("group", "dynamic")
    return Quantisation(codes, group, has_zeros, rows, is_reordered, scale_bits, targets)


def _compressed_tensors(values: Mapping[str, Any]) -> QuantisationConfig:
    sparsity, groups = values.get("sparsity_config"), values.get("config_groups") or {}
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _refusal(f"compressed-tensors' {sparsity['format']}")
    if not isinstance(groups, dict) or not all(isinstance(each, dict) for each in groups.values()):
        raise _refusal("compressed-tensors with config groups that are not spelled out")
    schemes = []
    for group in (each for each in groups.values() if isinstance(each.get("weights"), dict)):
        saved_as = group.get("format") or values.get("format")
        if saved_as in ("dense", "fakequant", None):
            raise KVPassError(
                "the weights of this compressed-tensors checkpoint are saved as floats, to be rounded as it "
                "runs, which is not supported; save it with save_compressed=True"
            )
        if saved_as not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors' {saved_as}")
        schemes.append(_compressed_scheme(group["weights"], _targets(group, "targets")))
    return QuantisationConfig("compressed-tensors", tuple(schemes), _targets(values, "ignore"))


def quantization_config_of(config: Mapping[str, Any]) -> Any:
    """As it is written. transformers also looks in the text model's config."""
    text = config.get("text_config")
    return config.get(CONFIG_KEY) or (text.get(CONFIG_KEY) if isinstance(text, dict) else None)


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantisation(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != CONFIG_KEY
    }


def read_quantisation(config: Mapping[str, Any]) -> QuantisationConfig | None:
    """Refuses, by name, a scheme that cannot be exported."""
    values = quantization_config_of(config)
    if not values:
        return None
    if not isinstance(values, dict):
        raise KVPassError("quantization_config is not an object")
    has_bitsandbytes_keys = values.get("load_in_4bit") or values.get("load_in_8bit")
    method = str(
        values.get("quant_method") or ("bitsandbytes" if has_bitsandbytes_keys else "unnamed")
    ).lower()
    # These rotate the activations as the model runs, so the weights alone are another model.
    for key in ("rotation", "rotation_config", "hadamard_config", "transform_config", "adapter"):
        if values.get(key):
            raise _refusal(f"{method} with a {key}")
    if method == "awq":
        version = str(values.get("version") or values.get("format") or "gemm").lower()
        if version != "gemm" or "llm" in str(values.get("backend")).lower():
            raise _refusal(f"AWQ in {version if version != 'gemm' else values['backend']} packing")
        return _integers(values, "awq")
    if method == "gptq":
        packing = str(values.get("checkpoint_format") or values.get("format") or "gptq").lower()
        if packing not in ("gptq", "gptq_v2") or values.get("is_marlin_format"):
            raise _refusal(f"GPTQ in {'marlin' if values.get('is_marlin_format') else packing} packing")
        return _integers(values, packing)
    if method == "auto-round":
        packing, kind = str(values.get("packing_format")), str(values.get("data_type", "int"))
        if packing not in _AUTO_ROUND_PACKINGS or not kind.startswith("int"):
            raise _refusal(f"auto-round's {kind} in {packing} packing")
        return _integers(values, _AUTO_ROUND_PACKINGS[packing])
    if method in ("fp8", "fbgemm_fp8"):
        rows, columns = _block(values.get("weight_block_size"))
        return _one_scheme(values, "fp8", Quantisation("fp8", columns, False, rows, scale_bits=32))
    if method == "mxfp4":
        experts = Quantisation("fp4", MX_GROUP, False, scale_bits=8, targets=(target_within("experts"),))
        return _one_scheme(values, "mxfp4", experts)
    if method == "compressed-tensors":
        return _compressed_tensors(values)
    raise _refusal(f"{method} quantisation")
