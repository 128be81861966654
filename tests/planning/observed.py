"""What transformers' own model code caches, seen by running it on the meta device."""

import sys
from contextlib import ExitStack
from unittest import mock

import torch
import torch.fx.experimental._config as fx_config
import transformers
from transformers.cache_utils import Cache

MASK_WINDOWS = {
    "create_causal_mask": None,
    "create_sliding_window_causal_mask": "sliding_window",
    "create_chunked_causal_mask": "attention_chunk_size",
}
UNSEEN = mock.ANY  # for code that does not go through the shared attention and mask functions


def build_model(values):
    values = dict(values)
    config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return auto.from_config(
            config, attn_implementation="eager", experts_implementation="batched_mm"
        ).eval()


def observe_layers(values):
    """(query heads, KV heads, K width, V width, window) for each write to the cache in one forward pass."""
    model = build_model(values)
    layers, windows, awaiting_attention = [], {}, []

    def update(cache, keys, values, *args, **kwargs):
        layers.append([UNSEEN, keys.shape[1], keys.shape[-1], values.shape[-1], UNSEEN])
        awaiting_attention[:] = layers[-1:]
        return keys, values

    def watch_mask(create, window_key):
        def watched(*args, **kwargs):
            mask = create(*args, **kwargs)
            config = args[0] if args else kwargs["config"]
            windows[id(mask)] = (mask, window_key and getattr(config, window_key))
            return mask

        return watched

    def watch_attention(attend):
        def watched(module, query, key, value, attention_mask=None, *args, **kwargs):
            if awaiting_attention:
                layer = awaiting_attention.pop()
                layer[0], layer[4] = query.shape[1], windows.get(id(attention_mask), (None, UNSEEN))[1]
            return attend(module, query, key, value, attention_mask, *args, **kwargs)

        return watched

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(Cache, "update", update))
        patches.enter_context(fx_config.patch(meta_nonzero_assume_all_nonzero=True))
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, window_key in MASK_WINDOWS.items():
                if name in vars(code):
                    patches.enter_context(
                        mock.patch.object(code, name, watch_mask(vars(code)[name], window_key))
                    )
            if attend := vars(code).get("eager_attention_forward"):
                patches.enter_context(
                    mock.patch.object(code, "eager_attention_forward", watch_attention(attend))
                )
        with torch.no_grad(), torch.device("meta"):
            model(input_ids=torch.zeros(1, 3, dtype=torch.long), use_cache=True)
    return [tuple(layer) for layer in layers]
