"""Times the large model in PyTorch, in bf16 throughout, with each call captured as a CUDA graph.

It has fused projections and PyTorch's own attention, and is not compiled. A rehearsal runs it on the CPU.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from records import SETTINGS, record

try:
    import torch
    from torch.nn import functional
except ImportError:
    record("pytorch", "skipped", reason="this host has no PyTorch")
    sys.exit()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = SETTINGS["config"]
HIDDEN, INNER, HEAD = (CONFIG[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
QUERIES, KV_HEADS = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).div_(64)


class Layer:
    def __init__(self) -> None:
        self.qkv, self.output = (
            random((QUERIES + 2 * KV_HEADS) * HEAD, HIDDEN),
            random(HIDDEN, QUERIES * HEAD),
        )
        self.gate_up, self.down, self.norms = (
            random(2 * INNER, HIDDEN),
            random(HIDDEN, INNER),
            random(2, HIDDEN) + 1,
        )
        self.keys, self.values = random(2, 1, KV_HEADS, CONFIG["max_position_embeddings"], HEAD)

    def __call__(self, x: torch.Tensor, held: int, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Several tokens must be the first ones."""
        end = held + len(x)
        heads = functional.linear(functional.rms_norm(x, [HIDDEN], self.norms[0]), self.qkv)
        turning, values = (
            heads.view(1, len(x), -1, HEAD).transpose(1, 2).split([QUERIES + KV_HEADS, KV_HEADS], 1)
        )
        queries, keys = torch.addcmul(turning * cos, turning.roll(HEAD // 2, -1), sin).split(
            [QUERIES, KV_HEADS], 1
        )
        self.keys[:, :, held:end], self.values[:, :, held:end] = keys, values
        seen = self.keys[:, :, :end], self.values[:, :, :end]
        attended = functional.scaled_dot_product_attention(
            queries, *seen, is_causal=len(x) > 1, enable_gqa=True
        )
        x = torch.addmm(x, attended.transpose(1, 2).reshape(len(x), -1), self.output.T)
        gate, up = functional.linear(functional.rms_norm(x, [HIDDEN], self.norms[1]), self.gate_up).chunk(
            2, -1
        )
        return torch.addmm(x, functional.silu(gate) * up, self.down.T)


class Llama:
    def __init__(self) -> None:
        self.layers = [Layer() for _ in range(CONFIG["num_hidden_layers"])]
        self.table, self.head = random(2, CONFIG["vocab_size"], HIDDEN)
        self.norm, self.angles = random(HIDDEN) + 1, random(2, CONFIG["max_position_embeddings"], HEAD)

    def greedy_token(self, ids: torch.Tensor, held: int) -> torch.Tensor:
        x = functional.embedding(ids, self.table)
        for layer in self.layers:
            x = layer(x, held, *self.angles[:, held : held + len(ids)])
        return functional.linear(functional.rms_norm(x[-1:], [HIDDEN], self.norm), self.head).argmax()


def captured(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    if DEVICE == "cpu":
        return call
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # libraries must have set themselves up
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replayed() -> torch.Tensor:
        graph.replay()
        return result

    return replayed


def seconds_of(call: Callable[[], torch.Tensor], times: int) -> float:
    """Each result is read, as a decoding loop must."""
    ready, found = captured(call), []
    for _ in range(1 + SETTINGS["rounds"]):
        start = time.perf_counter()
        for _ in range(times):
            ready().item()
        found.append((time.perf_counter() - start) / times)
    return statistics.median(found[1:])


@torch.no_grad()
def main() -> None:
    if DEVICE == "cpu" and not SETTINGS["is_rehearsal"]:
        record("pytorch", "skipped", reason="this host's PyTorch sees no GPU")
        return
    record("pytorch", "PyTorch", version=torch.__version__, device=DEVICE)
    model, ids = Llama(), torch.arange(max(SETTINGS["prefills"]), device=DEVICE)
    for depth in SETTINGS["depths"]:
        seconds = seconds_of(partial(model.greedy_token, ids[:1], depth), 32)
        record("pytorch", f"decode at depth {depth}", **{"tokens/s": 1 / seconds})
    for count in SETTINGS["prefills"]:
        seconds = seconds_of(partial(model.greedy_token, ids[:count], 0), 1)
        record("pytorch", f"prefill of {count}", **{"tokens/s": count / seconds})
    square = random(2 * HIDDEN, 2 * HIDDEN)
    seconds = seconds_of(lambda: [square @ square for _ in range(8)][-1][0, 0], 1) / 8
    record("pytorch", "a large product", **{"TFLOP/s": 2 * len(square) ** 3 / seconds / 1e12})


if __name__ == "__main__":
    main()
