"""Estimates the weights from a model built without storage, grouped by how the exporter divides them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvpass.planning.aliases import TEXT_MODEL
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.model_classes import build_on_meta
from kvpass.planning.quantised_bits import checkpoint_quantisation, quantised_bits
from kvpass.planning.state_layers import StateLayer
from kvpass.planning.topology import Topology

_FLOAT_BITS = {"f32": 32, "f16": 16, "bf16": 16}
_MLP = re.compile(r"mlp|ffn|feed_forward|expert|moe|\.fc[12]\.|\.(up|down)_proj\.")
_ROUTER = re.compile(r"router|\.gate\.")
_KV_PROJECTION = re.compile(r"\.(k_proj|v_proj|kv_proj|key|value)\.")
_QKV_PROJECTION = re.compile(r"qkv|query_key_value|c_attn", re.IGNORECASE)
_QUERY_PROJECTION = re.compile(r"\.(q_proj|query)\.")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_SHARED_BY_HEADS = re.compile(r"_a_proj|norm|index")  # MLA's down-projections serve every head


@dataclass
class Weights:
    """Bytes by the rule that spreads them over devices."""

    basis: str
    known: bool = True
    whole: float = 0  # on every device: norms, position tables, routers
    by_query_heads: float = 0
    by_kv_heads: float = 0
    by_rows: dict[int, float] = field(default_factory=Counter)  # type: ignore[arg-type]  # MLPs, vocabulary
    by_mixer: dict[StateLayer, float] = field(default_factory=Counter)  # type: ignore[arg-type]

    by_layer: dict[int, float] = field(default_factory=Counter)  # type: ignore[arg-type]  # of all the above
    # The widths of a token's activations.
    hidden: int = 0
    logits: int = 0
    inner: int = 0  # of the widest MLP, or of the experts that a token takes
    choices: int = 0  # of experts

    @property
    def total(self) -> float:
        divided = [self.by_query_heads, self.by_kv_heads, *self.by_rows.values(), *self.by_mixer.values()]
        return self.whole + sum(divided)


def estimate_weights(topology: Topology, values: Mapping[str, Any], weight_type: str) -> Weights:
    if topology.config is None:
        return Weights("unknown, as transformers cannot build this model from its config", known=False)
    if (quantisation := checkpoint_quantisation(values)) is None:
        return Weights(
            "unknown, as quantization_config does not say how many bits a weight takes", known=False
        )
    try:
        text = topology.config.get_text_config(decoder=True)
        try:
            model = build_on_meta(topology.config)
        except (ImportError, LookupError):  # a vision tower may need a library that the text model does not
            model = build_on_meta(text)
        parameters = _text_parameters(model, nested=text is not topology.config)
        vocabulary = {
            id(m.weight) for m in (model.get_input_embeddings(), model.get_output_embeddings()) if m
        }
        packed = quantised_bits(model, quantisation, weight_type)
    except Exception as error:  # model code raises whatever its arithmetic does
        return Weights(f"unknown, as the model cannot be built from its config ({error!r:.120})", known=False)

    dtype = topology.config.dtype or text.dtype
    element_bytes = getattr(dtype, "itemsize", 2 if quantisation else 4)  # gpt-oss names none
    matrix_bits = _FLOAT_BITS.get(weight_type, 8 * element_bytes)
    bits = _mean_bits([p for p in parameters.values() if id(p) not in vocabulary], packed)
    table_bits = _mean_bits([p for p in parameters.values() if id(p) in vocabulary], packed)
    assumed = "16 bits" if quantisation else "float32"
    attention = tuple(f"{name}." for name, m in model.named_modules() if _is_attention(m))
    mixers = tuple(f"{name}." for name, m in model.named_modules() if topology.state_layers and _is_mixer(m))
    weights = Weights(
        f"estimated from {sum(p.numel() for p in parameters.values()):,} parameters"
        + (" of the text model" if text is not topology.config else "")
        + (f" in {str(dtype).removeprefix('torch.')}" if dtype else f" in {assumed}, as no dtype is given")
        + (f", matrices in {weight_type}" if weight_type in _FLOAT_BITS else "")
        + (f", projections in {bits:.4g} bits with their scales" if bits else "")
        + (f", the vocabulary in {table_bits:.4g}" if table_bits else "")
        + ("" if _states_vocabulary(values) else ", with the default vocabulary, as none is given")
    )
    by_token = {id(each) for name, each in parameters.items() if "embed_tokens" in name}  # for each layer
    hidden = getattr(text, "hidden_size", None)
    weights.hidden = hidden or model.get_input_embeddings().weight.shape[-1]
    chosen = next((n for key in _CHOSEN_EXPERTS if isinstance(n := getattr(text, key, None), int)), 1)
    layer_of = _layer_numbers(model, parameters, topology.layers)
    unsplit = _normed_across_heads(model)
    for name, parameter in parameters.items():
        shape = tuple(parameter.shape)
        float_bits = matrix_bits if len(shape) > 1 else 8 * element_bytes
        size = parameter.numel() * packed.get(id(parameter), float_bits) / 8
        if id(parameter) in layer_of:
            weights.by_layer[layer_of[id(parameter)]] += size
        if id(parameter) in vocabulary:
            weights.logits = shape[0]
            weights.by_rows[shape[0]] += size
            continue
        if id(parameter) in by_token:
            weights.by_rows[shape[0]] += size
            continue
        # DBRX's attention is inside a module called norm_attn_norm.
        within = next((name.removeprefix(each) for each in attention if name.startswith(each)), None)
        in_attention = within is not None and not _SHARED_BY_HEADS.search(within)
        in_mlp = _MLP.search(name) and not _ROUTER.search(name) and "norm" not in name
        if id(parameter) in unsplit:
            weights.whole += size
        elif name.startswith(mixers) and "_a_proj" not in name:  # a low-rank product's first half stays whole
            weights.by_mixer[topology.state_layers[0]] += size
        elif in_attention:
            _add_attention(weights, name, size, len(shape), topology.cached_layers[0])
        elif in_mlp and shape and shape != (hidden,):
            inner = next((n for n in reversed(shape) if n != hidden), shape[-1])
            inner //= 2 if "gate_up" in name else 1
            weights.by_rows[inner] += size
            weights.inner = max(weights.inner, inner * (chosen if len(shape) == 3 else 1))
            weights.choices = max(weights.choices, chosen if len(shape) == 3 else 0)
        else:
            weights.whole += size
    return weights


def _mean_bits(parameters: list[Any], packed: Mapping[int, float]) -> float:
    """Of those that are quantised; 0 if none is."""
    counts = [(each.numel(), packed[id(each)]) for each in parameters if id(each) in packed]
    return sum(size * bits for size, bits in counts) / max(sum(size for size, _ in counts), 1)


def _states_vocabulary(values: Mapping[str, Any]) -> bool:
    nested = (values[key] for key in TEXT_MODEL if isinstance(values.get(key), dict))
    return "vocab_size" in values or any(map(_states_vocabulary, nested))


def _add_attention(weights: Weights, name: str, size: float, rank: int, layer: CachedLayer) -> None:
    if _KV_PROJECTION.search(name):
        weights.by_kv_heads += size
    elif _QKV_PROJECTION.search(name):
        kv_columns = layer.kv_heads * layer.head_elements
        kv_size = size * kv_columns / (kv_columns + layer.query_heads * layer.key_width)
        weights.by_kv_heads += kv_size
        weights.by_query_heads += size - kv_size
    elif rank > 1 or _QUERY_PROJECTION.search(name):
        weights.by_query_heads += size
    else:
        weights.whole += size  # the output projection's bias


def _layer_numbers(model: Any, parameters: Mapping[str, Any], layers: int) -> dict[int, int]:
    """By the ids of parameters. The layers are the list of modules that has most of the text model's."""
    of_text = set(map(id, parameters.values()))
    stacks = (each for each in model.modules() if type(each).__name__ == "ModuleList")
    stack: Any = max(stacks, key=lambda each: sum(id(p) in of_text for p in each.parameters()), default=[])
    return {id(p): at * layers // len(stack) for at, layer in enumerate(stack) for p in layer.parameters()}


def _normed_across_heads(model: Any) -> set[int]:
    """The ids of projections whose whole row is normalised, as in OLMo 2. Every device computes those."""
    found = set()
    for module in filter(_is_attention, model.modules()):
        for part in "qk":
            projection, norm = (getattr(module, f"{part}_{kind}", None) for kind in ("proj", "norm"))
            width, scale = getattr(projection, "out_features", None), getattr(norm, "weight", None)
            if projection is not None and scale is not None and scale.shape == (width,):
                found |= {id(each) for each in projection.parameters()}
    return found


def _is_mixer(module: Any) -> bool:
    return any(type(each).__name__ == "Conv1d" for each in module.children())


def _is_attention(module: Any) -> bool:
    return type(module).__name__.endswith(("Attention", "MLA")) and not _is_mixer(module)


def _text_parameters(model: Any, *, nested: bool) -> dict[str, Any]:
    """Tied weights appear once. Vision and audio towers are left out: the plan is for the text model."""
    parameters = dict(model.named_parameters())
    if not nested:
        return parameters
    parts = (model.get_decoder(), model.get_output_embeddings())
    of_text = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    return {name: parameter for name, parameter in parameters.items() if id(parameter) in of_text}
