"""Gives a KV cache to IR that kvpass did not export, and compiles it with stock IREE.

Run it where kvpass is installed: python examples/cache_foreign_ir.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import iree.runtime
import numpy as np
import torch
import transformers
from torch_mlir import fx

PASSES = [
    "--raise-attention",
    "--inject-positions",  # appends the argument `positions`
    "--inject-causal-mask=context=64",  # appends `indices`
    "--replicate-kv-heads=repeat=2",
    "--inject-kv-cache=context=64 kv-dtype=f32",  # appends `slots`
    "--lower-attention",
]
TARGET = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
]


class Logits(torch.nn.Module):
    """A small Llama with random weights, as a function of token ids alone."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
        ).eval()
        for module in self.modules():  # torch-mlir's importer finds only the buffers that are saved
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


def run(tool: str, *arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name(tool), *map(str, arguments)], check=True)


def main() -> None:
    torch.manual_seed(0)
    model, ids = Logits(), torch.randint(100, (1, 12))
    with tempfile.TemporaryDirectory() as name:
        plain, cached, compiled = (Path(name) / each for each in ("plain.mlir", "cached.mlir", "cached.vmfb"))
        # The token count must be dynamic.
        plain.write_text(str(fx.export_and_import(model, ids, dynamic_shapes=[{1: torch.export.Dim.AUTO}])))
        run("kvpass-opt", plain, *PASSES, "-o", cached)
        run("iree-compile", cached, *TARGET, "-o", compiled)
        step = iree.runtime.load_vm_flatbuffer(compiled.read_bytes(), driver="local-sync").main

    # A prompt of eight tokens, then one at a time. The module remembers the earlier ones.
    calls = [np.arange(8), *np.arange(8, 12)[:, None]]
    logits = np.concatenate([np.asarray(step(ids.numpy()[:, at], at, at, 0 * at)) for at in calls], 1)
    error = np.abs(logits - model(ids).detach().numpy()).max()
    print(f"largest difference from PyTorch without a cache: {error:.1e}")
    sys.exit(0 if error < 1e-4 else 1)


if __name__ == "__main__":
    main()
