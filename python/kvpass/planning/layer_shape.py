"""Reads one attention layer's heads, widths and window."""

from dataclasses import asdict, dataclass, field
from typing import Any

from kvpass.errors import KVPassError
from kvpass.planning import aliases
from kvpass.planning.layer_kinds import LayerKind, attention_block
from kvpass.planning.limits import MAX_CONTEXT, MAX_HEADS, MAX_WIDTH
from kvpass.planning.settings import Setting, Settings

# Facts that transformers keeps in model code, where no config key shows them.
_SLIDING_KV_HEAD_FACTOR = {"mimo_v2_flash": 2}


@dataclass(frozen=True)
class CachedLayer:
    """A layer that owns a KV cache. Layers of one shape compare equal.

    A latent (MLA) layer has one KV head: its key is the latent, and its value the RoPE part.
    """

    query_heads: int
    kv_heads: int
    key_width: int
    value_width: int
    window: int | None = None  # the sliding window, or the chunk of chunked attention
    latent: bool = False
    chunked: bool = False
    index: int = field(default=0, compare=False)  # among all the model's layers
    device: int | None = None  # once it is placed by layers

    @property
    def shape(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("index", "device")}

    @property
    def head_elements(self) -> int:
        return self.key_width + self.value_width


class LayerReader:
    """Reads layer `index`. Afterwards, `sources` holds the key or default behind each of its numbers."""

    def __init__(self, settings: Settings, index: int, layers: int, kind: LayerKind) -> None:
        self._settings = settings.of_layer(index)
        self._block = attention_block(settings, index, layers)
        self._index, self._layers, self._span = index, layers, kind.span
        self.sources: dict[str, str] = {}

    def read(self) -> CachedLayer:
        queries = self._require("query head count", aliases.QUERY_HEADS, "swa_num_attention_heads")
        query_heads = self._take("query_heads", queries, MAX_HEADS)
        rank = self._find(("kv_lora_rank",), "swa_kv_lora_rank")
        if rank is not None and rank.value != 0 and self._settings.value("use_mla") is not False:
            latent = True
            kvs, key = Setting(1, f"{rank.source} (one latent for all heads)"), rank
            value = self._rope_width()
        else:
            latent = False
            kvs, key = self._kv_heads(queries), self._key_width(queries)
            value = self._find(("v_head_dim",), "swa_v_head_dim") or key
        kv_heads = self._take("kv_heads", kvs, MAX_HEADS)
        if query_heads % kv_heads:
            raise KVPassError(
                f"{kvs.source} gives {kv_heads} KV heads, which do not divide "
                f"the {query_heads} query heads of {queries.source}"
            )
        key_width = self._take("key_width", key, MAX_WIDTH)
        value_width = self._take("value_width", value, MAX_WIDTH, least=0 if latent else 1)
        sizes, chunked = (query_heads, kv_heads, key_width, value_width), self._span == "chunked"
        return CachedLayer(*sizes, self._window(), latent, chunked, self._index)

    def _take(self, fact: str, found: Setting, limit: int, *, least: int = 1) -> int:
        self.sources[fact] = found.source
        return found.count(limit, least=least)

    def _find(self, keys: tuple[str, ...], if_sliding: str = "", if_full: str = "") -> Setting | None:
        """This layer's value: under the key for its type if there is one, and from a list if it is one."""
        for_type = if_sliding if self._span == "sliding" else if_full
        found = (self._settings.find(for_type) if for_type else None) or self._settings.find(*keys)
        return found.at_layer(self._index, self._layers) if found else None

    def _require(self, what: str, keys: tuple[str, ...], if_sliding: str = "") -> Setting:
        if found := self._find(keys, if_sliding):
            return found
        raise KVPassError(f"the config gives no {what} (looked for {', '.join(keys)})")

    def _kv_heads(self, queries: Setting) -> Setting:
        settings = self._settings
        if group := self._block.find("n_heads_in_group"):
            if queries.value % group.count(MAX_HEADS):
                raise group.refusal(f"a divisor of the {queries.value} query heads")
            return Setting(queries.value // group.value, f"{queries.source} / {group.source}")
        if own := self._block.find(*aliases.KV_HEADS):
            return own
        flag, groups = settings.find("multi_query_attention"), settings.find("multi_query_group_num")
        if flag and _is_on(flag) and groups:
            return groups
        stated = self._find(aliases.KV_HEADS, "swa_num_key_value_heads", "num_global_key_value_heads")
        if single := self._multi_query_flag():
            # Files saved by transformers repeat the query heads beside the flag. Any other count wins.
            overrides_flag = settings.config is None and stated is not None and stated.value != queries.value
            if not overrides_flag:
                return Setting(1, single.source)
        if stated is None:
            return Setting(queries.value, f"{queries.source} (no KV head count is given)")
        factor = _SLIDING_KV_HEAD_FACTOR.get(getattr(type(settings.config), "model_type", ""))
        if factor and self._span == "sliding":
            return Setting(stated.value * factor, f"{stated.source} x {factor} in sliding layers")
        return stated

    def _multi_query_flag(self) -> Setting | None:
        settings = self._settings
        if settings.value("new_decoder_architecture"):  # Falcon then ignores its flag
            return None
        flag = settings.find("multi_query", "multi_query_attention")
        if flag and _is_on(flag):
            return flag
        name = settings.find("attn_config.attn_type", "attention_head_type")
        return name if name and str(name.value).startswith("multiquery") else None

    def _key_width(self, queries: Setting) -> Setting:
        if found := self._find(aliases.HEAD_WIDTH, "swa_head_dim", "global_head_dim"):
            hidden = self._find(aliases.HIDDEN_WIDTH)
            # Name the keys that the class divided, as one of them may be a default in turn.
            divided = hidden is not None and hidden.value == found.count(MAX_WIDTH) * queries.value
            if not (found.derived and divided):
                return found
        hidden = self._require("model width", aliases.HIDDEN_WIDTH)
        width, rest = divmod(hidden.count(MAX_WIDTH), queries.value)
        if rest and self._settings.config is None:  # transformers' own models round down
            raise hidden.refusal(f"a multiple of {queries.source} ({queries.value}) if there is no head_dim")
        return Setting(width, f"{hidden.source} / {queries.source}")

    def _rope_width(self) -> Setting:
        uses_rope = self._find(("no_rope_layers",))  # despite its name, 0 marks a layer without RoPE
        if uses_rope is not None and uses_rope.value == 0:
            return uses_rope
        return self._require("width of the latent's RoPE part", ("qk_rope_head_dim",))

    def _window(self) -> int | None:
        if own := self._block.find("window_length"):
            return self._take("window", own, MAX_CONTEXT)
        if self._span == "full":
            return None
        keys = (*aliases.WINDOW, "window_size") if self._span == "sliding" else ("attention_chunk_size",)
        found = self._settings.find(*keys)
        if found is None:
            raise KVPassError(f"layer {self._index} has {self._span} attention, but {keys[0]} is not set")
        if isinstance(found.value, list) and found.value:  # repeats along the layers
            found = found.entries()[self._index % len(found.value)]
        return self._take("window", found, MAX_CONTEXT)


def _is_on(flag: Setting) -> bool:
    if flag.value not in (True, False):  # the string "false" would count as true
        raise flag.refusal("true or false")
    return bool(flag.value)
