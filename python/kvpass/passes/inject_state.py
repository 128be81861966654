"""Has each recurrent op keep its state between calls, in a pool beside the KV cache's.

    kvpass.delta_rule(%q, %k, %v, %decay, %beta)
    =>  kvpass.delta_rule(%q, %k, %v, %decay, %beta, %indices, %slots) {layer = 1}

A token of index 0 starts from zeros. Any other continues from the state that its slot's page table names.
"""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.cache_spec import STATE_POOL
from kvpass.ir.attention import decoder_function
from kvpass.ir.builder import device_of
from kvpass.ir.cache import CacheSizes
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.recurrent import number_layers, read_recurrent, recurrent_ops
from kvpass.ir.signature import find_argument

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InjectState:
    name: ClassVar[str] = "inject-state"

    def run(self, module: ir.Operation) -> None:
        if not (stateless := [op for op in recurrent_ops(module) if read_recurrent(op).slots is None]):
            return
        indices, slots = (find_argument(decoder_function(module), role) for role in ("indices", "slots"))
        if slots is None:
            raise RefusalError(
                stateless[0], "state shares the KV cache's page tables; run inject-kv-cache first"
            )
        number_layers(module)
        ops, sizes, page_bytes = recurrent_ops(module), CacheSizes.read(module), Counter[int]()
        for op in ops:
            page_bytes[device_of(op) or 0] += read_recurrent(op).state.page_bytes
            replace(read_recurrent(op), indices=indices, slots=slots).replace(op)
        replace(sizes, pools=(*sizes.pools, STATE_POOL)).attach(module)
        per_device = " + ".join(f"{size:,}" for _, size in sorted(page_bytes.items()))
        log.debug("%s: %d states, %s bytes for a sequence", self.name, len(ops), per_device)
