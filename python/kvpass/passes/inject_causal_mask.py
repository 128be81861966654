"""Replaces the graph's own mask by one derived from each token's index in its sequence.

    kvpass.attention(%q, %k, %v, %mask)    =>    kvpass.attention(%q, %k, %v, %indices) {causal, window = 8}

That is right for any number of new tokens after any past. The old mask is evaluated first, and unless it is
exactly causal, with or without a sliding window or chunks, and ALiBi's bias, the model is refused.
"""

import logging
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.graph import ops_in
from kvpass.ir.signature import ensure_argument
from kvpass.passes.analysis.masks import CausalMask, read_mask, terms_of
from kvpass.planning.placement import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InjectCausalMask:
    name: ClassVar[str] = "inject-causal-mask"
    context: int = 4096  # the mask must be causal up to this length

    def __post_init__(self) -> None:
        Placement(context=self.context)

    def run(self, module: ir.Operation) -> None:
        function = decoder_function(module)
        read: dict[tuple[object, ...], CausalMask] = {}
        found: list[tuple[ir.Operation, CausalMask]] = []
        for op in ops_in(function, ATTENTION):
            attention = Attention.read(op)
            if attention.indices is None:
                terms = () if attention.mask is None else terms_of(attention.mask)
                own = (attention.causal, attention.window, attention.chunked, attention.slopes)
                if (key := (*own, attention.query_heads, attention.sinks is None, *terms)) not in read:
                    read[key] = read_mask(op, self.context)
                found.append((op, read[key]))
        indices = ensure_argument(function, "indices")
        for op, mask in found:
            replace(Attention.read(op), mask=None, causal=True, indices=indices, **asdict(mask)).replace(op)
        log.debug(
            "%s: %d masks replaced, %d of them with a window and %d with ALiBi",
            self.name,
            len(found),
            sum(mask.window is not None for _, mask in found),
            sum(mask.slopes is not None for _, mask in found),
        )
