"""The sizes of a bundle."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    is_rehearsal: bool
    config: dict[str, int]  # of a Llama
    experts: dict[str, int]
    weights: tuple[str, ...]  # the large model is timed with each
    depths: tuple[int, int]  # of decoding
    prefills: tuple[int, ...]
    rounds: int
    flushing_bytes: int  # that a kernel's timing reads in turn, so that none is left in the L2 cache


FULL = Scale(
    is_rehearsal=False,
    config={  # Llama-3-8B's
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    },
    experts={"matrices": 128, "choices": 8, "depth": 2048, "width": 768},  # Qwen3-30B-A3B's
    weights=("bf16", "int4", "int8"),
    depths=(64, 4096),
    prefills=(512, 2048),
    rounds=5,
    flushing_bytes=2**28,
)
REHEARSAL = Scale(
    is_rehearsal=True,
    config={
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "vocab_size": 160,
        "max_position_embeddings": 192,
    },
    experts={"matrices": 4, "choices": 2, "depth": 64, "width": 32},
    weights=("bf16", "int4"),
    depths=(8, 140),
    prefills=(40,),
    rounds=1,
    flushing_bytes=2**14,
)
