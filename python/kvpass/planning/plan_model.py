"""`kvpass.plan`: checks its arguments, finds the config and any adapter, and makes the plan."""

import os
from collections.abc import Sequence
from dataclasses import replace

from kvpass.errors import KVPassError
from kvpass.planning.adapter_config import (
    ADAPTER_CONFIG,
    NO_ADAPTER,
    ambiguous_adapter,
    base_of,
    check_mergeable,
)
from kvpass.planning.config_file import (
    locate_adapter_config,
    locate_config,
    read_json_object,
    refuse_gguf_weights,
)
from kvpass.planning.heads import SPLITS
from kvpass.planning.placement import Placement, check_choice
from kvpass.planning.plan import Plan, make_plan
from kvpass.quantisation.config import WEIGHT_TYPES
from kvpass.sizes import parse_sizes


def plan(
    model: str | os.PathLike[str],
    *,
    devices: int | None = None,
    shares: str | Sequence[int] | None = None,
    split: str | None = None,
    kv_repeat: int = 1,
    context: int | None = None,
    max_sequences: int = 1,
    kv_dtype: str = "auto",
    weights: str = "checkpoint",
    memory: str | int | Sequence[str | int] | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Plan:
    """Plans `model` (a hub id, a folder or a config file) from its config alone.

    `memory` is what each device has, as bytes or as text such as "24GiB". With a size for each of several
    devices, `split` and `shares` are chosen unless given. `weights` and `adapter` are as for an export.
    """
    sizes = [] if memory is None else parse_sizes(memory)
    placement = Placement(
        1, SPLITS[0] if split is None else split, kv_repeat, context, max_sequences, kv_dtype
    )
    if len(sizes) > 1 and devices is None and shares is None:
        devices = len(sizes)
    placement = placement.on_devices(devices, shares)
    if len(sizes) not in (0, 1, placement.devices):
        raise KVPassError(
            f"--memory has {len(sizes)} sizes, but the plan's devices number {placement.devices}"
        )
    check_choice("--weights", weights, WEIGHT_TYPES)
    base = model, revision
    config, adapter_config = locate_config(*base), None
    if config.name == ADAPTER_CONFIG:
        base = base_of(read_json_object(config), model)
        config, adapter_config = locate_config(*base), config
    if adapter is not None:
        adapter_config = None if adapter == NO_ADAPTER else locate_adapter_config(adapter)
    each_size = tuple(sizes * placement.devices if len(sizes) == 1 else sizes)
    made = replace(make_plan(config, placement.on_devices(1)), _memory=each_size, _weight_type=weights)
    if adapter_config and weights == "checkpoint":  # a merged matrix is stored in f32, and any may be one
        made = replace(made, _weight_type="f32")
    if len(sizes) > 1:
        made = made.with_best_placement(
            placement, SPLITS if split is None else [split], keeps_shares=shares is not None
        )
    else:
        made = made.with_placement(placement)
    try:
        if adapter_config:
            check_mergeable(read_json_object(adapter_config), adapter or model)
        elif adapter is None and (config.parent / ADAPTER_CONFIG).exists():
            raise ambiguous_adapter(model)
        made.check_exportable(is_trusted=False, has_adapter=adapter_config is not None)
        refuse_gguf_weights(*base, config)
    except KVPassError as error:
        return replace(made, _export_refusal=str(error))
    return made
