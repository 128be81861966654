"""The pipeline that turns what is left of our own ops into IR that stock `iree-compile` takes."""

from dataclasses import dataclass
from typing import ClassVar

from kvpass.ir.pass_manager import Pass
from kvpass.passes.insert_transfers import InsertTransfers
from kvpass.passes.lower_caches import LowerCaches
from kvpass.passes.lower_crossings import LowerCrossings
from kvpass.passes.lower_experts import LowerExperts
from kvpass.passes.lower_lookups import LowerLookups
from kvpass.passes.lower_parameters import LowerParameters
from kvpass.passes.lower_state import LowerState
from kvpass.passes.lower_uncached_attention import LowerUncachedAttention

LOWERING_PASSES: list[type[Pass]] = [
    LowerCaches,
    LowerState,
    LowerUncachedAttention,
    LowerExperts,
    LowerParameters,
    LowerLookups,
    LowerCrossings,
    InsertTransfers,
]


@dataclass(frozen=True)
class LowerAttention:
    name: ClassVar[str] = "lower-attention"

    def passes(self) -> list[Pass]:
        return [each() for each in LOWERING_PASSES]
