"""Divides a module among devices.

    %o = linear (attention %q, %k, %v), %w       %p0 = linear (attention <heads 0..4>), <columns of %w>   on 0
                                           =>    %p1 = linear (attention <heads 5..8>), <columns of %w>   on 1
                                                 %o0, %o1 = kvpass.all_reduce(%p0, %p1)

Attention is split by heads or tokens, a scan by heads, a convolution by channels, an MLP or expert by its
inner width, and the embedding and the output head by vocabulary. Everything else is computed on each device
that needs it. With `shares`, each device's part of all these is in proportion.

With `split=layers`, each device gets whole layers instead.
"""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function, number_caches
from kvpass.ir.builder import to_attribute
from kvpass.ir.devices import DEVICE_COUNT, device_count
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import (
    functions,
    ops_in,
)
from kvpass.ir.recurrent import number_layers
from kvpass.passes.sharding.device_assignment import place_ops
from kvpass.passes.sharding.pipeline_parallel import split_layers
from kvpass.passes.sharding.tensor_parallel import split_within_layers
from kvpass.planning.placement import Placement

log = logging.getLogger(__name__)


def _check_shardable(op: ir.Operation) -> None:
    attention = Attention.read(op)
    if attention.cache is not None:
        raise RefusalError(op, "attention already has a cache; run `shard` before inject-kv-cache")
    if attention.indices is None:
        raise RefusalError(op, "attention is not known to be causal; run inject-causal-mask first")


@dataclass(frozen=True)
class Shard:
    name: ClassVar[str] = "shard"
    devices: int = 1
    split: str = "heads"
    shares: str = ""

    def __post_init__(self) -> None:
        self._placement()

    def _placement(self) -> Placement:
        devices = None if self.shares and self.devices == 1 else self.devices
        return Placement(split=self.split).on_devices(devices, self.shares or None)

    def run(self, module: ir.Operation) -> None:
        decoder, shares = decoder_function(module), self._placement().device_shares
        if device_count(module) == len(shares):
            return
        if device_count(module) > 1:
            raise RefusalError(module, f"the module is already sharded for {device_count(module)} devices")
        for op in ops_in(decoder, ATTENTION):
            _check_shardable(op)
        if self.split == "layers":
            counts = Counter(split_layers(decoder, shares))
            number_caches(module)
            number_layers(module)
            layers = " + ".join(map(str, counts.values()))
            log.debug("%s: %s layers on %d devices", self.name, layers, len(shares))
        else:
            split_within_layers(module, shares, self.split)
        for function in functions(module):
            place_ops(function)
        module.attributes[DEVICE_COUNT] = to_attribute(len(shares))
