"""The plan: which heads, and how many bytes, each device holds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from kvpass.cache_spec import STATE_POOL, CacheSpec
from kvpass.cache_types import WIDER_TYPES
from kvpass.planning.config_file import (
    read_config,
)
from kvpass.planning.exportable import check_exportable
from kvpass.planning.fit import Fit, MemoryNeeds, check_fit
from kvpass.planning.footprint import (
    cache_devices,
    cache_per_device,
    cache_spec,
    layers_per_device,
    on_devices,
    place_layer,
    state_per_device,
    weights_per_device,
    working_per_device,
)
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.placement import Placement
from kvpass.planning.search import best_placement
from kvpass.planning.state_layers import state_bytes
from kvpass.planning.topology import Topology, read_topology
from kvpass.planning.weights import Weights, estimate_weights

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Plan:
    placement: Placement
    context: int
    layer_dtypes: tuple[str, ...]  # of each cached layer
    state_bytes: tuple[int, ...]  # of one sequence's recurrent layers, per device; empty if there are none
    cache_devices: tuple[int, ...]  # of each cached layer; empty unless the split is by layers
    _topology: Topology = field(repr=False)
    _config: Mapping[str, Any] = field(repr=False, compare=False)
    _memory: tuple[int, ...] = field(default=(), repr=False)  # of each device
    _weight_type: str = field(default="checkpoint", repr=False)
    _export_refusal: str | None = field(default=None, repr=False)

    @cached_property
    def cache_bytes(self) -> tuple[int, ...]:
        """Per device."""
        layers = on_devices(self.cached_layers, self.cache_devices)
        return cache_per_device(
            layers, self.state_bytes, self.placement, self.usable_context, self.layer_dtypes
        )

    @property
    def usable_context(self) -> int:
        return min(self.context, self.rope_switch or self.context)

    @property
    def kind(self) -> str:
        """The model's own kind of attention, before --kv-repeat: mha, gqa, mqa or mla."""
        return self._topology.kind

    @property
    def cached_layers(self) -> tuple[CachedLayer, ...]:
        return self._topology.cached_layers

    @property
    def model_context(self) -> int | None:
        return self._topology.context

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which the model changes its RoPE table. No sequence may cross it."""
        return self._topology.rope_switch

    @property
    def sparse_limit(self) -> str | None:
        """Why a model with sparse attention is exported only for a short context."""
        if "sparse-index" not in self._topology.uncached:
            return None
        return "kvpass has no cache for a sparse indexer, and needs a context in which every key is kept"

    def check_exportable(self, *, is_trusted: bool, has_adapter: bool) -> None:
        check_exportable(
            self._config, self._topology, self.context, is_trusted=is_trusted, has_adapter=has_adapter
        )

    @cached_property
    def fit(self) -> Fit | None:
        """The verdict on `memory`, if one was given."""
        if not self._memory:
            return None
        return check_fit(
            MemoryNeeds(self._topology, self._weights), self.placement, self.context, self._memory
        )

    def with_best_placement(self, asked: Placement, splits: Sequence[str], *, keeps_shares: bool) -> "Plan":
        """With the placement that suits its memory best."""
        needs = MemoryNeeds(self._topology, self._weights)
        best = best_placement(needs, asked, self.context, self._memory, splits, keeps_shares=keeps_shares)
        return self.with_placement(best)

    def with_placement(self, placement: Placement) -> "Plan":
        """Refuses a placement that is impossible."""
        for layer in set(self.cached_layers):
            place_layer(layer, placement)
        return replace(
            self,
            placement=placement,
            state_bytes=state_per_device(self._topology, placement),
            cache_devices=cache_devices(self._topology, placement),
        )

    @cached_property
    def _weights(self) -> Weights:
        return estimate_weights(self._topology, self._config, self._weight_type)

    def as_dict(self, *, weights: bool = True) -> dict[str, Any]:
        """What `kvpass plan --json` prints. `weights=False` leaves out what needs a model built."""
        topology, placement, first = self._topology, self.placement, self.cached_layers[0]
        (one_copy,) = cache_per_device(
            self.cached_layers,
            state_bytes(topology.state_layers, (1,)) or [sum(self.state_bytes)],
            replace(placement.on_devices(1), kv_repeat=1),
            self.usable_context,
            self.layer_dtypes,
        )
        result: dict[str, Any] = {
            "model_type": topology.model_type,
            "kind": topology.kind,
            "layers": topology.layers,
            "cached_layers": len(self.cached_layers),
            "uncached_layers": dict(topology.uncached),
            "layer_shapes": self._layer_shapes(),
            "query_heads": first.query_heads,
            "kv_heads": first.kv_heads,
            "effective_kv_heads": first.kv_heads * placement.kv_repeat,
            "kv_elements_per_token": topology.kv_elements_per_token,
            "state_pages": STATE_POOL.default_pages(self.usable_context, placement.max_sequences)
            * bool(self.state_bytes),
            "model_context": self.model_context,
            "context": self.context,
            "max_sequences": placement.max_sequences,
            "kv_dtype": placement.assumed_dtype,
            "kv_dtype_is_assumed": placement.kv_dtype in WIDER_TYPES,
            "split": placement.split,
            "shares": list(placement.device_shares),
            "kv_repeat": placement.kv_repeat,
            "replication": round(sum(self.cache_bytes) / one_copy, 4),
            "devices": self._devices(),
            "sources": dict(topology.sources),
            "assumptions": list(topology.assumptions),
            "warnings": self._warnings(),
            "export_refusal": self._export_refusal,
        }
        if weights:
            result["weights"] = self._weights.basis
            sizes = weights_per_device(self._weights, topology, placement)
            working = working_per_device(self._weights, self.cached_layers, placement, self.context)
            for device, size, beside in zip(result["devices"], sizes, working, strict=True):
                device["working_bytes"] = beside if self._weights.known else None
                device["weight_bytes"] = size if self._weights.known else None
                device["total_bytes"] = size + device["cache_bytes"] if self._weights.known else None
            if self.fit is not None:
                result["memory"] = asdict(self.fit)
        return result

    def with_layers(self, layers: Sequence[CachedLayer]) -> "Plan":
        """Those that a trace has found."""
        topology = replace(self._topology, cached_layers=tuple(layers))
        return replace(self, _topology=topology, layer_dtypes=(self.placement.assumed_dtype,) * len(layers))

    def specs_of(self, number: int) -> list[CacheSpec]:
        """Of a cached layer, for each device."""
        layer = self.cached_layers[number]
        return [
            cache_spec(layer, shard, self.layer_dtypes[number])
            for shard in place_layer(layer, self.placement)
        ]

    def _rows_held(self, layer: CachedLayer, device: int | None = None) -> int:
        """Room for this many tokens of a full sequence: on all devices together, or in one part's cache."""
        spec = self.specs_of(self.cached_layers.index(layer))[device or 0]
        return spec.pool.pages_held(self.usable_context) * (
            spec.pool.page_tokens if device is None else spec.page_rows
        )

    def _layer_shapes(self) -> list[dict[str, Any]]:
        indices: dict[CachedLayer, list[int]] = {}
        for layer in self.cached_layers:
            indices.setdefault(layer, []).append(layer.index)
        return [
            {"layers": layers, "tokens_kept": self._rows_held(shape)} | shape.shape
            for shape, layers in indices.items()
        ]

    def _devices(self) -> list[dict[str, Any]]:
        layers = layers_per_device(self._topology, self.placement)
        return [
            {
                **({"layers": layers[device]} if self.placement.split == "layers" else {}),
                "query_heads": list(shard.query_heads),
                "kv_heads": list(shard.kv_heads),
                "token_part": shard.token_part,
                "token_parts": shard.token_parts,
                "token_parts_held": shard.part_count,
                "capacity": self._rows_held(self.cached_layers[0], device) * shard.part_count,
                "state_bytes": self.state_bytes[device] if self.state_bytes else 0,
                "cache_bytes": self.cache_bytes[device],
            }
            for device, shard in enumerate(place_layer(self.cached_layers[0], self.placement))
        ]

    def _warnings(self) -> list[str]:
        warnings = []
        if self.model_context is not None and self.context > self.model_context:
            warnings.append(f"a context of {self.context} is beyond the model's own {self.model_context}")
        if self.rope_switch is not None and self.context > self.rope_switch:
            warnings.append(
                f"the model changes its RoPE table beyond {self.rope_switch} tokens, so sequences stop there"
            )
        for kind, what in _NOT_COUNTED.items():
            if kind in self._topology.uncached and not (kind == "recurrent" and self.state_bytes):
                warnings.append(f"{what} not counted")
        return [*warnings, *filter(None, [self.sparse_limit])]


_NOT_COUNTED = {
    "recurrent": "the recurrent layers' state, whose size only an export can find, is",
    "cross-attention": "the cross-attention cache, which grows with images or other input, is",
}


def make_plan(model: str | os.PathLike[str], placement: Placement) -> Plan:
    config = read_config(model)
    topology = read_topology(config)
    context = placement.context or min(
        filter(None, [topology.context, topology.rope_switch, DEFAULT_CONTEXT])
    )
    dtypes = (placement.assumed_dtype,) * len(topology.cached_layers)
    return Plan(placement, context, dtypes, (), (), topology, config).with_placement(placement)
