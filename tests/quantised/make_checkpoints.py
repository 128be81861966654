"""Packs tiny random models with the formats' own libraries, into `checkpoints/`. It needs:

    pip install torch transformers auto-round==0.16.1 compressed-tensors==0.21.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1

Give it the names of the folders to make, or none for all. Activation order has left compressed-tensors, so
`ct-int4-ordered` is made alone, with its release 0.14.0.1.

Each folder also gets `dequantised.json`: a digest of each quantised weight as its library unpacks it.
"""

import hashlib
import importlib
import importlib.util
import json
import shutil
import sys
import types
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from support.tiny_models import edit_config, save_tiny_model  # noqa: E402

# Two devices cut the output projection at column 48 and the MLP at 80: both inside a group of 32.
SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 160, "num_hidden_layers": 1}
QWEN2 = ("qwen2", SIZES | {"tie_word_embeddings": True})


def without_package_setup(package, module):
    """These packages import CUDA code and model classes of an older transformers as they start."""
    root = (
        Path(importlib.util.find_spec(package).submodule_search_locations[0])
        if package not in sys.modules
        else None
    )
    if root:
        for folder in [root, *(each for each in root.rglob("*") if each.is_dir())]:
            name = ".".join(folder.relative_to(root.parent).parts)
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module(f"{package}.{module}")


def linear_with(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def rounded(weight, bits, groups, is_symmetric, lowest_zero=1):
    """A packer takes a weight that is on its grid already, with the grid's scales and zeros."""
    top, members = 2**bits - 1, [weight[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([2 * each.abs().amax(1) / top for each in members], 1).half().float()
    middle = torch.full(scales.shape, 2 ** (bits - 1))
    zeros = middle if is_symmetric else (middle + torch.randint(-top // 4, top // 4, scales.shape))
    if not is_symmetric:
        zeros[::7], zeros[3::7] = lowest_zero, top
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros.float()


def awq(name, weight, group=32):
    gemm = without_package_setup("awq", "modules.linear.gemm")
    weight, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // group, False, 0)
    packed = gemm.WQLinear_GEMM.from_linear(linear_with(weight), 4, group, scales=scales.T, zeros=zeros.T)
    unpacked = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
    return packed.state_dict(), unpacked.T


def gptq(name, weight, bits=4, sym=False, order=None, group=32, v2=False):
    """With an `order` by "input", projections of the same input have the same, as GPTQ makes them."""
    rows, depth = weight.shape
    groups = torch.arange(depth) // (group if group > 0 else depth)
    if order:
        shared = name.rpartition(".")[0] + str(depth) if order == "input" else name
        generator = torch.Generator().manual_seed(int(hashlib.sha256(shared.encode()).hexdigest()[:8], 16))
        groups = groups[torch.randperm(depth, generator=generator)]
    weight, scales, zeros = rounded(weight, bits, groups, sym, 0 if v2 else 1)
    if v2:
        packed = importlib.import_module("auto_round_extension.torch.qlinear_torch").QuantLinear(
            bits, group, depth, rows, False
        )
        packed.device = "cpu"
        packed.pack(linear_with(weight), scales, zeros, None, "cpu")
    else:
        packed = without_package_setup("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear(
            bits, group, depth, rows, False
        )
        packed.pack(linear_with(weight), scales, zeros, groups.int())
        packed.autogptq_cuda_available = False
    state = packed.state_dict() | {"scales": packed.scales.half()}
    packed.scales = packed.scales.float()
    return state, packed(torch.eye(depth)).T


def compressed_fp8(name, weight, **arguments):
    from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(type="float", **arguments))
    block = arguments.get("block_structure") or (
        (1, weight.shape[1]) if arguments["strategy"] == "channel" else weight.shape
    )
    absmax = torch.nn.functional.max_pool2d(weight.abs()[None], list(block), ceil_mode=True)[0]
    scales = (
        (absmax / 448).bfloat16().float().reshape((1,) if arguments["strategy"] == "tensor" else absmax.shape)
    )
    state = FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    unpacked = FloatQuantizationCompressor.decompress(state, scheme)["weight"]
    return state | {"weight_scale": scales.bfloat16()}, unpacked


def compressor_of(scheme, saved_as):
    """Functions of a module's state. Releases that have activation order had another interface."""
    from compressed_tensors.compressors import BaseCompressor

    found = BaseCompressor.get_value_from_registry(saved_as)
    if scheme.weights.actorder != "group":
        return lambda state: found.compress(state, scheme), lambda state: found.decompress(state, scheme)

    def compress(state):
        zeros, order = state["weight_zero_point"], state["weight_g_idx"]
        packed = found().compress_weight(state["weight"], state["weight_scale"], scheme.weights, zeros, order)
        return {"weight_scale": state["weight_scale"], "weight_g_idx": order} | packed

    return compress, lambda state: {"weight": found().decompress_weight(dict(state), scheme.weights)}


def observed(weight, arguments):
    """A module's state once it is calibrated, by the range of each group. Its scales are exact in bf16."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    state, columns = {"weight": weight}, torch.arange(depth := weight.shape[1])
    if arguments.actorder == "group":
        columns = torch.randperm(depth, generator=torch.Generator().manual_seed(depth))
        state["weight_g_idx"] = (columns.argsort() // arguments.group_size).int()
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    groups = weight[:, columns].unflatten(1, (-1, arguments.group_size or depth))
    scales, zeros = calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale")
    )
    return state | {"weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}


def compressed(name, weight, config):
    """The library also decides which scheme a module has, if any."""
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match, match_targets

    parsed = QuantizationConfig.model_validate(config)
    schemes = {target: each for each in parsed.config_groups.values() for target in each.targets}
    module = torch.nn.Embedding(1, 1) if name.endswith("embed_tokens") else linear_with(weight)
    if not is_match(name, module, schemes, parsed.ignore):
        return None
    scheme = schemes[match_targets(name, module, schemes)[0]]
    compress, decompress = compressor_of(scheme, scheme.format or parsed.format)
    state = compress(observed(weight, scheme.weights))
    unpacked = nvfp4_in_f32(state, scheme) if "weight_global_scale" in state else decompress(state)["weight"]
    if state["weight_scale"].dtype == torch.float32:
        state["weight_scale"] = state["weight_scale"].bfloat16()
    if scheme.input_activations and not scheme.input_activations.dynamic:
        state |= {
            "input_scale": torch.ones(1).bfloat16(),
            "input_zero_point": torch.ones(1, dtype=torch.int8),
        }
    return state, unpacked


def nvfp4_in_f32(state, scheme):
    """The steps of its `decompress`, which ends by rounding to bf16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    rows, pairs = state["weight_packed"].shape
    codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
    scales = state["weight_scale"].float()
    return dequantize(codes, scales, args=scheme.weights, global_scale=state["weight_global_scale"])


def gpt_oss_experts(name, weight):
    """transformers unpacks them, but packs them only on a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = compressed_config("mxfp4-pack-quantized", config_group(**MXFP4))
    state, _ = compressed(name, weight.mT.flatten(0, 1), config)
    blocks = state["weight_packed"].view(len(weight), weight.shape[2], -1, 16)
    scales = state["weight_scale"].view(blocks.shape[:-1])
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales)


def fine_grained_fp8(name, weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    holder = types.SimpleNamespace(
        quantization_config=transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    )
    codes, scales = Fp8Quantize(holder).convert({"x.weight": weight}).values()
    return {"weight": codes, "weight_scale_inv": scales}, Fp8Dequantize(holder)._dequantize_one(
        codes, scales, torch.float32
    )


def gptq_case(model=QWEN2, **options):
    config = {"quant_method": "gptq", "bits": options.get("bits", 4), "group_size": options.get("group", 32)}
    config |= {"sym": options.get("sym", False), "desc_act": "order" in options}
    return (
        model,
        partial(gptq, **options),
        config | ({"checkpoint_format": "gptq_v2"} if "v2" in options else {}),
    )


def awq_case(model=QWEN2, group=32):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return model, partial(awq, group=group), config


def compressed_case(**arguments):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, **arguments}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    return (
        QWEN2,
        partial(compressed_fp8, **arguments),
        config | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}},
    )


def config_group(targets=("Linear",), saved_as=None, inputs=None, **weights):
    strategy = "group" if "group_size" in weights else "channel"
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": strategy} | weights
    return {"targets": list(targets), "weights": weights, "input_activations": inputs, "format": saved_as}


def compressed_config(saved_as, *groups, ignore=()):
    return {
        "quant_method": "compressed-tensors",
        "format": saved_as,
        "quantization_status": "compressed",
        "ignore": ["lm_head", *ignore],
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
    }


def ct_case(*arguments, model=QWEN2, **options):
    config = compressed_config(*arguments, **options)
    return model, partial(compressed, config=config), config


MXFP4 = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = {"type": "float", "group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
MIXTURE = QWEN2[1] | {"hidden_size": 96, "intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
CASES = {
    "awq": awq_case(),
    "awq-448-columns": awq_case(
        (
            "qwen2",
            QWEN2[1]
            | {"hidden_size": 128, "num_attention_heads": 14, "head_dim": 64, "intermediate_size": 128},
        ),
        128,
    ),
    "awq-86-groups": awq_case(
        ("llama", QWEN2[1] | {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 86 * 32})
    ),
    "gptq4-symmetric": gptq_case(sym=True),
    "gptq4-ordered": gptq_case(order="input"),
    "gptq4-each-ordered": gptq_case(order="projection", sym=True),
    "gptq4-v2": gptq_case(v2=True),
    "gptq8-by-channel": gptq_case(bits=8, group=-1, sym=True),
    "gptq8-ordered": gptq_case(bits=8, order="input"),
    "gptq8-v2": gptq_case(bits=8, v2=True),
    "gptq4-gpt2": gptq_case(
        ("gpt2", {"hidden_size": 96, "n_inner": 64, "num_hidden_layers": 1}), order="input"
    ),
    "gptq4-mixtral": gptq_case(
        ("mixtral", QWEN2[1] | {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 3}),
        order="input",
    ),
    "fp8-by-tensor": compressed_case(strategy="tensor"),
    "fp8-by-channel": compressed_case(strategy="channel"),
    "fp8-by-block": compressed_case(strategy="block", block_structure=[64, 64]),
    "fp8-deepseek": (
        (
            "deepseek_v3",
            {"hidden_size": 48, "num_key_value_heads": 6, "intermediate_size": 80, "num_hidden_layers": 1}
            | LATENT,
        ),
        fine_grained_fp8,
        FP8_BLOCKS,
    ),
    "ct-int4": ct_case("pack-quantized", config_group(group_size=32, actorder="weight")),
    "ct-int4-ordered": ct_case(
        "pack-quantized", config_group(group_size=32, symmetric=False, actorder="group")
    ),
    "ct-int4-experts": ct_case(
        "pack-quantized",
        config_group(group_size=32, symmetric=False),
        model=("qwen3_moe", MIXTURE | {"num_experts": 3, "moe_intermediate_size": 64}),
        ignore=["re:.*mlp.gate$"],
    ),
    "ct-w8a8": ct_case(
        "int-quantized", config_group(num_bits=8, inputs={"strategy": "tensor", "symmetric": False})
    ),
    "ct-mixed": ct_case(
        "mixed-precision",
        config_group(["Linear"], "pack-quantized", num_bits=8, symmetric=False),
        config_group(["Embedding"], "pack-quantized", num_bits=8, group_size=32),
        config_group(["re:.*gate_proj"], "pack-quantized", symmetric=False),
        config_group(["re:.*down_proj"], "int-quantized", group_size=32, symmetric=False),
        config_group(["model.layers.0.self_attn.o_proj"], "mxfp8-quantized", **MXFP4, num_bits=8),
        config_group(["re:.*[ov]_proj"], "float-quantized", type="float", num_bits=8),
        ignore=["re:.*k_proj"],
    ),
    "ct-mxfp4": ct_case("mxfp4-pack-quantized", config_group(**MXFP4)),
    "ct-nvfp4": ct_case("nvfp4-pack-quantized", config_group(**NVFP4)),
    "mxfp4-gpt-oss": (
        ("gpt_oss", MIXTURE | {"num_local_experts": 3, "sliding_window": 8}),
        gpt_oss_experts,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    ),
}


def digest(weight):
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def finish(folder, digests):
    (folder / "dequantised.json").write_text(json.dumps(digests, indent=1) + "\n")
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors", "dequantised.json"):
            path.unlink()


def is_offered(key, weight, packer):
    if packer is gpt_oss_experts:
        return weight.dim() == 3
    in_layer = (".layers." in key or ".h." in key) and not key.endswith(".gate.weight")
    return weight.dim() == 2 and (in_layer or getattr(packer, "func", None) is compressed)


def pack_case(folder, model, packer, config):
    dtype = torch.bfloat16 if folder.name.startswith(("ct-", "mxfp4")) else torch.float16
    save_tiny_model(folder, model[0], dtype=dtype, **model[1])
    tensors, digests = load_file(folder / "model.safetensors"), {}
    for key, weight in list(tensors.items()):
        name, is_turned = key.removesuffix(".weight"), model[0] == "gpt2"
        if is_offered(key, weight, packer) and (
            made := packer(name, (weight.T if is_turned else weight).float())
        ):
            (state, unpacked), joint = made, "_" if name == key else "."
            del tensors[key]
            tensors |= {name + joint + part: each.contiguous() for part, each in state.items()}
            digests[key] = digest(unpacked.T if is_turned else unpacked)
    save_file(
        {key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_config(folder, quantization_config=config)
    finish(folder, digests)


def main():
    for name in sys.argv[1:] or [name for name in CASES if name != "ct-int4-ordered"]:
        torch.manual_seed(0)
        shutil.rmtree(folder := HERE / "checkpoints" / name, ignore_errors=True)
        pack_case(folder, *CASES[name])


if __name__ == "__main__":
    with torch.no_grad():
        main()
