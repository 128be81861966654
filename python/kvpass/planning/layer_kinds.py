"""What each layer is: which attend, over what span, and which own no cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvpass.errors import KVPassError
from kvpass.planning import aliases
from kvpass.planning.limits import MAX_LAYERS
from kvpass.planning.model_classes import windows_every_layer
from kvpass.planning.settings import Setting, Settings


@dataclass(frozen=True)
class LayerKind:
    span: str | None  # "full", "sliding" or "chunked"; None for a layer that owns no KV cache
    uncached: str | None = None  # what the layer does that a KV cache does not cover
    reads: str | None = field(default=None, compare=False)  # the span of an earlier cache that it shares


FULL, SLIDING, CHUNKED = LayerKind("full"), LayerKind("sliding"), LayerKind("chunked")
RECURRENT = LayerKind(None, "recurrent")
NO_ATTENTION = LayerKind(None, "attention-free")
CROSS_ATTENTION = LayerKind(None, "cross-attention")
SHARING = LayerKind(None, "cache-sharing")

_NAMED_KINDS = {
    # A reference layer keeps its whole prompt, which may be the whole context.
    **dict.fromkeys(("full_attention", "attention", "global", "reference_sliding_attention", "*"), FULL),
    **dict.fromkeys(("sliding_attention", "local"), SLIDING),
    "chunked_attention": CHUNKED,
    **dict.fromkeys(("linear_attention", "mamba", "recurrent", "conv", "M"), RECURRENT),
    **dict.fromkeys(("mlp", "moe", "-", "E"), NO_ATTENTION),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), LayerKind("full", "sparse-index")),
    "hybrid": LayerKind("full", "recurrent"),
    "hybrid_sliding": LayerKind("sliding", "recurrent"),
}


def read_layer_kinds(settings: Settings, layers: int) -> tuple[list[LayerKind], list[str]]:
    """Each layer's kind, and the sources that decided them."""
    pattern, kinds = _listed_kinds(settings, layers) or _periodic_kinds(settings, layers) or (None, [])
    if settings.config is not None:
        kinds = kinds or [FULL] * layers
        if settings.find(*aliases.WINDOW) and windows_every_layer(type(settings.config)):
            kinds = [SLIDING if kind == FULL else kind for kind in kinds]
    elif pattern is None:
        pattern, kinds = _windowed_kinds(settings, layers)
    sources = [pattern.source] if pattern else []
    for found, indices, kind in _exceptions(settings, layers):
        kinds = [
            replace(kind, reads=old.span) if index in indices else old for index, old in enumerate(kinds)
        ]
        sources += [found.source] if indices else []
    if settings.value("add_cross_attention", "cross_layer_interval"):
        kinds = [replace(kind, uncached=CROSS_ATTENTION.uncached) for kind in kinds]
    return kinds, sources


def cache_order(settings: Settings, layers: int) -> list[int]:
    """Layer indices in the order they run. A looped model keeps a cache for each pass through a layer."""
    if (passes := settings.find("loop_num_passes")) is not None:
        start = _layer_count(settings, "loop_layer_index_start", layers)
        stop = _layer_count(settings, "loop_layer_index_end", layers)
    elif settings.value("recurrent_kv_cache_mode") == "per_loop" and (
        passes := settings.find("n_recurrent_loops")
    ):
        start = _layer_count(settings, "n_input_layers", layers)
        stop = start + _layer_count(settings, "n_recurrent_layers", layers - start)
    else:
        return list(range(layers))
    loop = range(start, max(start, stop))
    return [
        *range(start),
        *list(loop) * passes.count(MAX_LAYERS // max(len(loop), 1)),
        *range(loop.stop, layers),
    ]


def _layer_count(settings: Settings, key: str, limit: int) -> int:
    found = settings.find(key)
    return found.count(limit, least=0) if found else 0


def _named_kind(name: Setting) -> LayerKind:
    if not isinstance(name.value, str) or name.value not in _NAMED_KINDS:
        raise KVPassError(
            f"{name.source} has layers of type {name.value!r:.60}, whose cache kvpass cannot size"
        )
    return _NAMED_KINDS[name.value]


def _listed_kinds(settings: Settings, layers: int) -> tuple[Setting, list[LayerKind]] | None:
    if found := settings.find("layer_types", "layers_block_type", "attention_layers"):
        return found, [_named_kind(name) for name in found.entries(layers)]
    if found := settings.find("hybrid_override_pattern"):
        letters = Setting(list(str(found.value)), found.source)
        return found, [_named_kind(letter) for letter in letters.entries(layers)]
    if (found := settings.find("block_types")) and (cycle := found.entries()):
        return found, [_named_kind(cycle[index % len(cycle)]) for index in range(layers)]
    for key, by_flag in (("attn_type_list", (RECURRENT, FULL)), ("hybrid_layer_pattern", (FULL, SLIDING))):
        if found := settings.find(key):
            return found, [by_flag[flag.count(1, least=0)] for flag in found.entries(layers)]
    if found := settings.find("attn_layer_indices", "attn_layer_idx", "full_attn_idxs"):
        attending = _indices(found, layers)
        return found, [FULL if index in attending else RECURRENT for index in range(layers)]
    return None


def _periodic_kinds(settings: Settings, layers: int) -> tuple[Setting, list[LayerKind]] | None:
    if found := settings.find("attn_layer_period"):
        period = found.count(MAX_LAYERS)
        offset = _layer_count(settings, "attn_layer_offset", period - 1)
    elif found := settings.find("full_attention_interval", "layer_group_size"):
        period = found.count(MAX_LAYERS)
        offset = period - 1
    else:
        return None
    return found, [FULL if index % period == offset else RECURRENT for index in range(layers)]


def _windowed_kinds(settings: Settings, layers: int) -> tuple[Setting | None, list[LayerKind]]:
    """Where nothing gives the layers' types, all attend, and a window may cover some or all of them."""
    window = settings.find(*aliases.WINDOW)
    if window is None or window.value in (0, -1, []) or settings.value("use_sliding_window") is False:
        return None, [FULL] * layers

    def sliding_where(found: Setting, slides: Callable[[int], bool]) -> tuple[Setting, list[LayerKind]]:
        return found, [SLIDING if slides(index) else FULL for index in range(layers)]

    if isinstance(cycle := window.value, list):
        return sliding_where(window, lambda index: cycle[index % len(cycle)] is not None)
    if found := settings.find("sliding_window_pattern", "global_attn_every_n_layers"):
        if isinstance(letters := found.value, str) and letters:  # "LLLG": local and global
            return sliding_where(found, lambda index: letters[index % len(letters)] == "L")
        period = found.count(MAX_LAYERS)
        return sliding_where(found, lambda index: (index + 1) % period != 0)
    if found := settings.find("max_window_layers"):
        first = found.count(MAX_LAYERS, least=0)
        return sliding_where(found, lambda index: index >= first)
    return window, [SLIDING] * layers


def _indices(found: Setting, layers: int) -> set[int]:
    # A model cut down to fewer layers often keeps the whole list, and its code never reaches the rest.
    return {entry.count(MAX_LAYERS, least=0) for entry in found.entries()} & set(range(layers))


def _exceptions(settings: Settings, layers: int) -> list[tuple[Setting, set[int], LayerKind]]:
    """Layers that a further key takes out of the pattern."""
    exceptions = []
    if found := settings.find("cross_attention_layers"):
        exceptions.append((found, _indices(found, layers), CROSS_ATTENTION))
    if found := settings.find("kv_sharing_modes"):
        modes = found.entries(layers)
        readers = {index for index, mode in enumerate(modes) if str(mode.value).startswith("reuse")}
        exceptions.append((settings.find("num_kv_shared_layers") or found, readers, SHARING))
    elif found := settings.find("num_kv_shared_layers"):
        exceptions.append((found, set(range(layers - found.count(layers, least=0), layers)), SHARING))
    elif settings.value("use_cla") and (found := settings.find("cla_share_factor")):
        period = found.count(MAX_LAYERS)
        exceptions.append((found, {index for index in range(layers) if index % period}, SHARING))
    if found := settings.find("block_configs"):
        blocks = [attention_block(settings, index, layers) for index in range(layers)]
        skipped = {
            i for i, block in enumerate(blocks) if block.value("no_op") or block.value("replace_with_linear")
        }
        exceptions.append((found, skipped, NO_ATTENTION))
    return exceptions


def attention_block(settings: Settings, index: int, layers: int) -> Settings:
    """One layer's entry in the `block_configs` of a model found by architecture search. Otherwise empty."""
    found = settings.find("block_configs")
    if found is None:
        return Settings({})
    block = found.entries(layers)[index]
    if not isinstance(block.value, dict) or not isinstance(block.value.get("attention"), dict):
        raise block.refusal("a list of objects that each describe `attention`")
    return Settings(block.value["attention"], f"{found.source}[].attention.")
