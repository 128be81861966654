"""The length at which a model changes its RoPE table. Keys cached before it would all be wrong after it."""

from collections.abc import Mapping

from kvpass.planning.settings import Settings


def depends_on_length(rope_type: object) -> bool:
    return isinstance(rope_type, str) and (rope_type == "longrope" or "dynamic" in rope_type)


def read_rope_switch(settings: Settings) -> int | None:
    """The most tokens that get the first table, by transformers' rules; None if there is only one table."""
    parameters = getattr(settings.config, "rope_parameters", None)
    if not isinstance(parameters, Mapping):
        return None
    switches = []
    for each in [parameters, *(by_type for by_type in parameters.values() if isinstance(by_type, Mapping))]:
        if each.get("rope_type") == "longrope":
            switches.append(each.get("original_max_position_embeddings"))
        elif depends_on_length(each.get("rope_type")):
            switches.append(getattr(settings.config, "max_position_embeddings", None))
    return min((switch for switch in switches if isinstance(switch, int) and switch > 0), default=None)
