"""A model's attention, layer by layer, as its config describes it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpass.errors import KVPassError
from kvpass.planning import aliases
from kvpass.planning.layer_kinds import RECURRENT, cache_order, read_layer_kinds
from kvpass.planning.layer_shape import CachedLayer, LayerReader
from kvpass.planning.limits import MAX_CONTEXT, MAX_LAYERS
from kvpass.planning.rope import read_rope_switch
from kvpass.planning.settings import Settings
from kvpass.planning.stages import Block, read_blocks
from kvpass.planning.state_layers import StateLayer, read_state_layer
from kvpass.planning.text_model import find_text_model

# In a config that no class explains, an unread key like these may change the cache.
_SUSPECT_KEY = re.compile(
    r"kv_|_kv|key_value|head_dim|heads|multi_?query|gqa|mamba|ssm|linear_att|lightning|hybrid|recurren|loop"
    r"|ut_steps|cross_att|layer_(type|pattern|ind|idx)|attn_layer|per_layer|index_"
)


@dataclass(frozen=True)
class Topology:
    model_type: str | None
    layers: int
    cached_layers: tuple[CachedLayer, ...]
    state_layers: tuple[StateLayer, ...]  # the recurrent ones, if the config gives their sizes
    blocks: tuple[Block, ...]
    uncached: Mapping[str, int]  # how many layers do each thing that a KV cache does not cover
    context: int | None
    rope_switch: int | None
    sources: Mapping[str, str]
    assumptions: tuple[str, ...]
    config: Any = field(compare=False, repr=False)  # transformers' config object, if it has one

    @property
    def kind(self) -> str:
        if any(layer.latent for layer in self.cached_layers):
            return "mla"
        if all(layer.kv_heads == layer.query_heads for layer in self.cached_layers):
            return "mha"
        return "mqa" if all(layer.kv_heads == 1 for layer in self.cached_layers) else "gqa"

    @property
    def kv_elements_per_token(self) -> int:
        return sum(layer.kv_heads * layer.head_elements for layer in self.cached_layers)


def read_topology(values: Mapping[str, Any]) -> Topology:
    model = find_text_model(values)
    settings = model.settings
    layer_count = settings.find(*aliases.LAYERS)
    if layer_count is None:
        raise KVPassError(
            f"the config gives no layer count (looked for {', '.join(aliases.LAYERS)}); "
            "is it a language model's config.json?"
        )
    layers = layer_count.count(MAX_LAYERS)
    if settings.config is None:
        _check_aliases_agree(settings)

    kinds, kind_sources = read_layer_kinds(settings, layers)
    sources = {"layers": [layer_count.source], "layer_kinds": kind_sources}
    cached, order = [], cache_order(settings, layers)
    for index in order:
        if kinds[index].span is not None:
            reader = LayerReader(settings, index, layers, kinds[index])
            cached.append(reader.read())
            for fact, source in reader.sources.items():
                sources.setdefault(fact, []).append(source)
    if not cached:
        others = " or ".join(sorted({kind.uncached for kind in kinds if kind.uncached}))
        raise KVPassError(
            f"by {' and '.join(kind_sources)}, no layer has attention with a KV cache of its own: "
            f"all are {others}"
        )

    context = None
    limit = settings.find(*aliases.CONTEXT)
    # -1 and 1e30 are both in use for "no limit".
    if (
        limit
        and limit.value != -1
        and not (isinstance(limit.value, int | float) and limit.value > MAX_CONTEXT)
    ):
        context = limit.count(MAX_CONTEXT)
        sources["model_context"] = [limit.source]

    recurrent = sum(kind.uncached == RECURRENT.uncached for kind in kinds)
    state = read_state_layer(settings) if recurrent else None
    model_type = values.get("model_type")
    return Topology(
        model_type=model_type if isinstance(model_type, str) else None,
        layers=layers,
        cached_layers=tuple(cached),
        state_layers=(state,) * recurrent if state else (),
        blocks=read_blocks(kinds, order),
        uncached=dict(Counter(kind.uncached for kind in kinds if kind.uncached)),
        context=context,
        rope_switch=read_rope_switch(settings),
        sources={fact: "; ".join(dict.fromkeys(found)) for fact, found in sources.items() if found},
        assumptions=(*model.assumptions, *_assumptions(settings, layers, cached)),
        config=model.whole_config,
    )


def _check_aliases_agree(settings: Settings) -> None:
    """With no class to say which alias the model's code reads, two that differ cannot be settled."""
    for keys in (aliases.LAYERS, aliases.QUERY_HEADS, aliases.KV_HEADS):
        stated = [found for key in keys if (found := settings.in_file(key)) and isinstance(found.value, int)]
        for other in stated[1:]:
            if other.value != stated[0].value:
                raise KVPassError(
                    f"{stated[0].source} is {stated[0].value}, but {other.source} is {other.value}"
                )


def _assumptions(settings: Settings, layers: int, cached: Sequence[CachedLayer]) -> Iterator[str]:
    if settings.config is None:
        if not settings.find(*aliases.KV_HEADS) and all(x.kv_heads == x.query_heads for x in cached):
            yield "no KV head count is given: assumed one for each query head"
        if not settings.find(*aliases.HEAD_WIDTH) and not cached[0].latent:
            yield "no head width is given: assumed the model's width / query heads"
        read = {key.partition(".")[0] for key in settings.consulted}
        unread = [key for key, value in settings.stated.items() if value and key not in read]
        if suspects := sorted(filter(_SUSPECT_KEY.search, unread)):
            yield f"assumed that these keys do not change the cache: {', '.join(suspects):.400}"
        return
    for keys, used in (
        (aliases.LAYERS, [layers]),
        (aliases.QUERY_HEADS, [layer.query_heads for layer in cached]),
        (aliases.KV_HEADS, [layer.kv_heads for layer in cached if not layer.latent]),
        (aliases.HEAD_WIDTH, [layer.key_width for layer in cached if not layer.latent]),
    ):
        for found in settings.ignored(*keys):
            if used and found.value not in used:
                yield (
                    f"{found.source} is {found.value!r:.40}, but transformers' {settings.config.model_type} "
                    f"code does not read it: assumed {used[0]}, as that code does"
                )
    if settings.has_own_code:
        yield (
            "the config names model code of its own, which was not run: "
            f"assumed that it attends as transformers' {settings.config.model_type} does"
        )
