"""Finds the layers that attend to an earlier layer's keys and values, and so need no cache of their own.

    kvpass.attention(%q0, %k, %v)          kvpass.attention(%q0, %k, %v)
    kvpass.attention(%q1, %k, %v)    =>    kvpass.attention(%q1, %k, %v) {reads_layer = 0}

The two must see the same tokens, and group their heads alike, so that a device has the heads that both need.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.devices import device_count
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import ops_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShareCaches:
    name: ClassVar[str] = "share-caches"

    def run(self, module: ir.Operation) -> None:
        ops = ops_in(decoder_function(module), ATTENTION)
        if device_count(module) > 1 or any(Attention.read(op).cache for op in ops):
            raise RefusalError(ops[0], "run share-caches before `shard` and inject-kv-cache")
        for op in ops:
            if Attention.read(op).indices is None:
                raise RefusalError(op, "attention is not known to be causal; run inject-causal-mask first")
        layers: dict[tuple[object, ...], int] = {}
        for op in ops:
            own = Attention.read(op)
            if own.reads_layer is not None:
                continue
            cached = (
                own.key,
                own.value,
                own.head_map,
                own.latent_width,
                own.cache_dtype,
                own.window,
                own.chunked,
            )
            if cached in layers:
                replace(own, reads_layer=layers[cached]).replace(op)
            else:
                layers[cached] = len(layers)
        log.debug(
            "%s: %d of %d attention blocks read an earlier one's cache",
            self.name,
            len(ops) - len(layers),
            len(ops),
        )
