"""The passes of an export, from `model.torch.mlir` to `model.passes.mlir`.

An export takes them in three runs, as it measures the model between the last two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from kvpass.ir.pass_manager import Pass
from kvpass.passes.absorb_latent import AbsorbLatent
from kvpass.passes.inject_causal_mask import InjectCausalMask
from kvpass.passes.inject_kv_cache import InjectKVCache
from kvpass.passes.inject_positions import InjectPositions
from kvpass.passes.inject_rows import InjectRows
from kvpass.passes.inject_state import InjectState
from kvpass.passes.insert_crossings import InsertCrossings
from kvpass.passes.raise_attention import RaiseAttention
from kvpass.passes.reduce_angles import ReduceAngles
from kvpass.passes.replicate_kv_heads import ReplicateKVHeads
from kvpass.passes.shard import Shard
from kvpass.passes.share_caches import ShareCaches


@dataclass(frozen=True)
class ExportPipeline:
    name: ClassVar[str] = "export-pipeline"
    devices: int = 1
    shares: str = ""
    split: str = "heads"
    kv_repeat: int = 1
    context: int = 4096
    max_sequences: int = 1
    kv_dtype: str = "f16"
    latent: bool = True  # whether to look for latent attention
    added: Mapping[str, Sequence[Pass]] = field(
        default_factory=dict, repr=False
    )  # by --add-pass, at each point

    def after_import(self) -> list[Pass]:
        return [*self.added.get("torch", ())]

    def to_attention(self) -> list[Pass]:
        return [
            RaiseAttention(),
            *([AbsorbLatent()] if self.latent else []),
            InjectPositions(),
            InjectCausalMask(self.context),
            *self.added.get("attention", ()),
            ShareCaches(),
        ]

    def to_caches(self) -> list[Pass]:
        return [
            ReduceAngles(),
            InjectRows(),
            ReplicateKVHeads(self.kv_repeat, self.devices, self.split, self.shares),
            Shard(self.devices, self.split, self.shares),
            InjectKVCache(self.context, self.max_sequences, self.kv_dtype, rings=True),
            InjectState(),
            InsertCrossings(),
            *self.added.get("passes", ()),
        ]

    def passes(self) -> list[Pass]:
        return [*self.after_import(), *self.to_attention(), *self.to_caches()]
