"""The target-neutral passes and pipelines."""

from kvpass.ir.pass_manager import Pass, Pipeline
from kvpass.passes.absorb_latent import AbsorbLatent
from kvpass.passes.extract_rank import ExtractRank
from kvpass.passes.inject_causal_mask import InjectCausalMask
from kvpass.passes.inject_kv_cache import InjectKVCache
from kvpass.passes.inject_positions import InjectPositions
from kvpass.passes.inject_rows import InjectRows
from kvpass.passes.inject_state import InjectState
from kvpass.passes.insert_crossings import InsertCrossings
from kvpass.passes.lower_attention import LOWERING_PASSES, LowerAttention
from kvpass.passes.pipeline import ExportPipeline
from kvpass.passes.raise_attention import RaiseAttention
from kvpass.passes.reduce_angles import ReduceAngles
from kvpass.passes.replicate_kv_heads import ReplicateKVHeads
from kvpass.passes.shard import Shard
from kvpass.passes.share_caches import ShareCaches
from kvpass.passes.simplify import Simplify

NEUTRAL_PASSES: list[type[Pass | Pipeline]] = [
    Simplify,
    RaiseAttention,
    AbsorbLatent,
    InjectPositions,
    InjectCausalMask,
    ShareCaches,
    ReduceAngles,
    InjectRows,
    ReplicateKVHeads,
    Shard,
    InjectKVCache,
    InjectState,
    InsertCrossings,
    ExtractRank,
    LowerAttention,
    *LOWERING_PASSES,
    ExportPipeline,
]
