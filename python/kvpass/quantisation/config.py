"""How weights are quantised: by `--weights`, or as a checkpoint's `quantization_config` says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpass.errors import KVPassError

WEIGHT_TYPES = ("checkpoint", "f32", "f16", "bf16", "int8", "int4")
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8}
ZERO_STEPS = {"int4": 16, "int8": 1}  # a zero point is a byte, which counts in these parts of a code

_SUPPORTED = "kvpass reads AWQ (GEMM), GPTQ (4 and 8 bits) and FP8"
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
    packing: str = ""  # in a checkpoint: awq, gptq, gptq_v2 or fp8
    block_rows: int = 0  # in an FP8 checkpoint with blocks
    is_reordered: bool = False  # a group's columns are not neighbours, and only g_idx says which they are

    @property
    def bits_per_weight(self) -> float:
        """As the artifact stores it: a group has at most 256 columns."""
        scale_bits = 32 if self.codes == "fp8" else 16
        return CODE_BITS[self.codes] + (scale_bits + 8 * self.has_zeros) / min(self.group or 256, 256)


# Of the projections. The embedding and the output head, which 4 bits harm most, are int8 under both.
AT_EXPORT = {"int8": Quantisation("int8", 64, False), "int4": Quantisation("int4", 32, True)}


def _refusal(what: str) -> KVPassError:
    way_out = f"{_SUPPORTED}, or export the original model with --weights int4"
    return KVPassError(f"{' '.join(what.split()):.200} is not supported; {way_out}")


def _size(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not (0 < value < 2**31 or value == -1):
        raise KVPassError(f"quantization_config has {name} {value!r:.40}, which is no size")
    return max(value, 0)


def _fp8(block: object) -> Quantisation:
    if block is not None and not (isinstance(block, list) and len(block) == 2):
        raise KVPassError(f"quantization_config has blocks of {block!r:.40}, and not of two sizes")
    rows, columns = (_size(each, "a block size of") for each in block or (-1, -1))
    return Quantisation("fp8", columns, False, "fp8", rows)


def _integers(values: Mapping[str, Any], packing: str) -> Quantisation:
    name, bits = packing.removesuffix("_v2").upper(), values.get("bits", values.get("w_bit"))
    if bits not in ((4,) if packing == "awq" else (4, 8)):
        raise _refusal(f"{name} with {bits!r} bits")
    if (words := values.get("pack_dtype", "int32")) != "int32":
        raise _refusal(f"{name} packed in {words}")
    group = _size(values.get("group_size", values.get("q_group_size", 128)), "group_size")
    is_symmetric = values.get("sym", packing != "awq") is True
    is_reordered = values.get("desc_act") is True and not values.get("static_groups")
    return Quantisation(f"int{bits:.0f}", group, not is_symmetric, packing, is_reordered=is_reordered)


def _compressed_tensors(values: Mapping[str, Any]) -> Quantisation:
    sparsity, groups = values.get("sparsity_config"), values.get("config_groups")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _refusal(f"compressed-tensors' {sparsity['format']}")
    if values.get("format") not in ("float-quantized", "naive-quantized") or not isinstance(groups, dict):
        raise _refusal(f"compressed-tensors' {values.get('format')}")
    found = set()
    for weights in (group.get("weights") for group in groups.values() if isinstance(group, dict)):
        if not isinstance(weights, dict):
            continue
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8) or weights.get(
            "symmetric"
        ) is False:
            raise _refusal(f"compressed-tensors' {weights.get('type')}{weights.get('num_bits')}")
        if (strategy := weights.get("strategy")) not in ("tensor", "channel", "block", "group"):
            raise _refusal(f"FP8 with a scale for each {strategy}")
        blocks = {"block": weights.get("block_structure"), "group": [1, weights.get("group_size")]}
        found.add(_fp8(blocks.get(strategy)))
    if len(found) != 1:
        raise _refusal(f"compressed-tensors with {len(found)} kinds of weights")
    return found.pop()


def read_quantisation(config: Mapping[str, Any]) -> Quantisation | None:
    """Refuses, by name, a scheme that cannot be exported."""
    values = config.get("quantization_config")
    if not values:
        return None
    if not isinstance(values, dict):
        raise KVPassError("quantization_config is not an object")
    has_bitsandbytes_keys = values.get("load_in_4bit") or values.get("load_in_8bit")
    method = str(
        values.get("quant_method") or ("bitsandbytes" if has_bitsandbytes_keys else "unnamed")
    ).lower()
    # These turn the activations as the model runs, so the weights alone are another model.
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
        return _fp8(values.get("weight_block_size"))
    if method == "compressed-tensors":
        return _compressed_tensors(values)
    raise _refusal(f"{method} quantisation")
