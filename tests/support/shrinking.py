"""Shrinks the default config of any model type, by what its keys are called.

Heads keep their real widths, and one layer of each kind stays. Windows shrink, so that a short text
crosses them.
"""

import copy
import re

import transformers

from support.odd_configs import CHANGES

VOCABULARY, ORDINARY_IDS = 320, range(8, 240)  # special tokens are moved above those
HEADS = 4

_LAYERS = r"num_hidden_layers|num_layers|n_layers?|depth|(de|en)coder_layers|num_(decoder_layers|blocks)"
_HEADS = r"num_attention_heads|n_heads?|num_heads|((de|en)coder_)?attention_heads"
_HIDDEN = r"hidden_size|d_model|n_embd|embed_dim|emb_dim"
_LAYER_INDICES = (
    r"cross_attention_layers|moe_layers|mlp_only_layers|attn_layer_indices|full_attn_idxs|hybrid_layer_ids"
    r"|.*_layer_ids|.*_layer_indices|index_layers"
)
# The most that a number may be, by the first pattern that fits its key.
_LIMITS = {
    r"(first_k_dense_replace|num_dense_layers|.*_layer_offset|moe_layer_start_index|max_window_layers)": 1,
    r".*(_layer_period|_interval|_layer_freq|_layer_step|sparse_step|window_pattern|every_n_layers)": 2,
    r"n_groups?|mamba_n_groups|num_expert_groups?|.*shared_experts?|zero_expert_num": 2,
    r"topk_groups?": 1,
    r".*experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|top_k|num_selected_experts": 2,
    r".*experts": 8,
    r".*(sliding_window|window_size|chunk_size)|floor_scale": 16,
    r"index_topk|indexer_budget": 48,  # beyond the text, and within the context that the sweep first asks for
    r".*(intermediate|ffn|_ff$|inner|mlp_dim|mlp_hidden|moe_hidden|dff).*": 96,
    r".*_rank|hidden_size_per_layer_input": 32,
    r".*vocab_size.*|.*_vocab": VOCABULARY,
    r".*codebook_size|num_embeddings": 256,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|n_ctx": 256,
}


def _key(values, pattern):
    return next(
        (key for key, value in values.items() if re.fullmatch(pattern, str(key)) and _is_count(value)), None
    )


def _is_count(value):
    return type(value) is int and value > 0


def _keep_layers(values, is_tower):
    """The first layer of each kind, and at least two."""
    if not (key := _key(values, _LAYERS)):
        return
    count = values[key]
    lists = {name: each for name, each in values.items() if isinstance(each, list | tuple)}
    indices = {name: each for name, each in lists.items() if re.fullmatch(_LAYER_INDICES, name)}
    by_layer = {name: each for name, each in lists.items() if len(each) == count > 3 and name not in indices}
    own = {int(layer): each for layer, each in (values.get("per_layer_config") or {}).items()}
    shared = count - (values.get("num_kv_shared_layers") or 0)
    kinds = {}
    for layer in range(count):
        marks = [each[layer] for each in by_layer.values()], [layer in each for each in indices.values()]
        kinds.setdefault(repr((marks, own.get(layer), layer >= shared)), layer)
    kept = sorted(kinds.values())[:8]
    if len(kept) == 1 and count > 1 and not is_tower:
        kept.append(1)
    values |= {name: len(kept) for name in values if re.fullmatch(_LAYERS, name) and _is_count(values[name])}
    values |= {name: [each[layer] for layer in kept] for name, each in by_layer.items()}
    values |= {name: [at for at, layer in enumerate(kept) if layer in each] for name, each in indices.items()}
    if own:
        values["per_layer_config"] = {at: own[layer] for at, layer in enumerate(kept) if layer in own}
    if shared < count:
        values["num_kv_shared_layers"] = sum(layer >= shared for layer in kept)


def _fewer_heads(count, heads):
    """Grouped heads stay grouped."""
    return min(count, heads, HEADS) if count >= heads else min(count, HEADS // 2)


def _fill_in(values, heads, hidden):
    """Some defaults are None, or no number that a real model has."""
    usual = {
        "num_key_value_heads": HEADS // 2,
        "num_experts_per_tok": 2,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
    }
    usual |= {"head_dim": hidden // heads, "n_inner": 96} if hidden else {}
    if "attention_multiplier" in values:
        values["attention_multiplier"] = 0.1  # at 1, attention would be all but one-hot
    values |= {key: each for key, each in usual.items() if values.get(key, each) is None}


class _Shrinker:
    def __init__(self):
        self.widths, self.special_ids = {}, {}

    def shrink(self, values, is_tower=False, heads=HEADS):
        _keep_layers(values, is_tower)
        heads_key, hidden_key = _key(values, _HEADS), _key(values, _HIDDEN)
        heads, hidden = values[heads_key] if heads_key else heads, values.get(hidden_key)
        _fill_in(values, heads, hidden)
        widths = dict(self.widths)
        if hidden:
            is_whole = heads_key and hidden % heads == 0
            is_implied = is_whole and values.get("head_dim") in (None, hidden // heads)
            widths[hidden] = min(hidden, hidden // heads * HEADS if is_implied else 256)
            self.widths.setdefault(hidden, widths[hidden])
        # The text model first: a tower's output has its width.
        for key in sorted(values, key=lambda key: key != "text_config"):
            if (
                isinstance(values[key], dict)
                and "rope" not in str(key)
                and key not in ("id2label", "label2id")
            ):
                self.shrink(
                    values[key], is_tower or bool(re.search("vis|audio|vq|perceiver", str(key))), heads
                )
                widths = self.widths | widths
            else:
                values[key] = self.shrunk(key, values[key], heads, hidden, widths)

    def shrunk(self, key, value, heads, hidden, widths):
        if isinstance(value, list):
            return [self.shrunk(key, each, heads, hidden, widths) for each in value]
        if not _is_count(value) or not isinstance(key, str):
            return value
        if (
            re.fullmatch(r".*(_token_id|_token_index|_token_ids|_id|_index)", key)
            and value >= ORDINARY_IDS.start
        ):
            return self.special_ids.setdefault(value, VOCABULARY - 1 - len(self.special_ids))
        if hidden and re.fullmatch(r"(n_)?mamba_(n_|num_)?heads|mamba_d_ssm", key):
            return max(value * widths[hidden] // hidden, 1)
        if (
            re.fullmatch(r".*(heads?|heads_per_layer|query_groups)", key)
            and "dim" not in key
            and "d_" not in key
        ):
            return _fewer_heads(value, heads)
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
        if limit is None and re.search("size|dim|d_model|embd|width|channels", key) and "head" not in key:
            return widths.get(
                value, min(value, 256) if re.search("hidden|projection|channels", key) else value
            )
        return min(value, limit or value)


def _merged(values, changes):
    for key, change in changes.items():
        values[key] = _merged(values.get(key) or {}, change) if isinstance(change, dict) else change
    return values


def tiny_config(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    values = copy.deepcopy(default.to_dict())
    _Shrinker().shrink(values)
    if "is_decoder" in values:
        values["is_decoder"] = True  # BERT and its kin are causal only with this
    return type(default).from_dict(_merged(values, copy.deepcopy(CHANGES.get(model_type, {}))))
