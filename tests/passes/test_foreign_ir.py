"""The passes on IR from plain torch-mlir, compiled by `iree-compile` with no flag of ours."""

import re
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np
import pytest
import torch
import transformers
from torch_mlir import fx

from kvpass.cli.opt import main
from support.commands import run_tool
from support.families import FAMILIES
from support.handwritten import Decoder
from support.matching import TINY_BOUND
from support.tiny_models import random_ids, randomise

IDS = torch.tensor([random_ids(14)])
MASK, CACHE = "--inject-causal-mask=context=64", "--inject-kv-cache=context=64,kv-dtype=f32"


class Logits(torch.nn.Module):
    def __init__(self, folder, attention):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
        for module in self.modules():  # the importer finds only the buffers that are saved
            module._non_persistent_buffers_set.clear()

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def handwritten(mask, positions="none"):
    model = Decoder(mask, positions)
    randomise(model, 0)
    return model


def rewrite(tmp_path, model, decomposed, *passes):
    table = None if decomposed else {}  # None is torch-mlir's own
    module = fx.export_and_import(
        model, IDS, dynamic_shapes=[{1: torch.export.Dim.AUTO}], decomposition_table=table
    )
    (tmp_path / "in.mlir").write_text(str(module))
    return main(
        [
            str(tmp_path / "in.mlir"),
            "--raise-attention",
            *passes,
            "--lower-attention",
            "-o",
            str(tmp_path / "out.mlir"),
        ]
    )


def compile_with(tmp_path, *arguments):
    assert rewrite(tmp_path, *arguments) == 0
    module = iree.compiler.compile_file(str(tmp_path / "out.mlir"), target_backends=["llvm-cpu"])
    return iree.runtime.load_vm_flatbuffer(module, driver="local-sync").main


def assert_cached_decoding_matches(run, model):
    chunks = [np.arange(5), np.arange(5, 12), np.array([12]), np.array([13])]
    logits = [np.asarray(run(IDS.numpy()[:, chunk], chunk, chunk, 0 * chunk)) for chunk in chunks]
    np.testing.assert_allclose(np.concatenate(logits, 1), model(IDS).data, rtol=0, atol=TINY_BOUND)


def sweep(cases, quick):
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.full) for case in cases]


STOCK = [
    (family, attention, decomposed)
    for family in ("llama", "opt", "codegen")
    for attention in ("sdpa", "eager")
    for decomposed in (False, True)
]


@pytest.mark.parametrize(
    ("family", "attention", "decomposed"),
    sweep(STOCK, [("opt", "sdpa", False)]),
)
def test_stock_models(tiny, tmp_path, capsys, family, attention, decomposed):
    model_type, config = FAMILIES[family]
    model, repeat = Logits(tiny(model_type, **config), attention), 3 if family == "llama" else 1
    passes = ["--inject-positions", MASK, f"--replicate-kv-heads=repeat={repeat}", CACHE]
    assert_cached_decoding_matches(compile_with(tmp_path, model, decomposed, *passes), model)
    report = capsys.readouterr().err
    for expected in (
        "raise-attention: 2 attention blocks",
        "inject-positions: 1 counts",
        "inject-causal-mask: 2 masks",
        f"replicate-kv-heads: KV heads {'2 -> 6' if family == 'llama' else '(6 -> 6|8 -> 8)'} in 2 blocks",
        "inject-kv-cache: 2 caches",
    ):
        assert re.search(expected, report)


HANDWRITTEN = [
    ("is_causal", "arange", False),
    ("window", "slice", True),
    ("buffer", "slice", False),
    ("soft cap", "none", False),
    ("alibi", "none", True),
    ("sinks", "arange", False),
]


@pytest.mark.parametrize(
    ("mask", "positions", "decomposed"),
    sweep(
        [*HANDWRITTEN, *((mask, positions, not kept) for mask, positions, kept in HANDWRITTEN)],
        HANDWRITTEN[1::2],
    ),
)
def test_a_handwritten_decoder_with_the_passes_in_another_order(
    tmp_path, capsys, mask, positions, decomposed
):
    model = handwritten(mask, positions)
    passes = ["--replicate-kv-heads=repeat=2", MASK, "--inject-positions", CACHE]
    assert_cached_decoding_matches(compile_with(tmp_path, model, decomposed, *passes), model)
    assert "KV heads 2 -> 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mask", "injected"),
    [("is_causal", False), ("soft cap", False), ("sinks", False), ("window", True), ("alibi", True)],
)
def test_attention_without_a_cache_matches(tmp_path, mask, injected):
    model = handwritten(mask)
    run = compile_with(tmp_path, model, False, *[MASK] * injected)
    logits = run(IDS.numpy(), *[np.arange(IDS.shape[1])] * injected)
    np.testing.assert_allclose(np.asarray(logits), model(IDS).data, rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize(
    ("mask", "positions", "passes", "message"),
    [
        ("window", "none", ["--inject-causal-mask=context=3", CACHE], "checked only up to 3 tokens"),
        ("none", "none", [MASK], "attention has no mask"),
        ("prefix", "none", [MASK], "neither causal nor a causal sliding window"),
        ("curved bias", "none", [MASK], "neither causal|not in proportion to the distance"),
        ("is_causal", "arange", [MASK, CACHE], "no support for aten.arange.* of the token count"),
        (
            "is_causal",
            "from the end",
            ["--inject-positions", MASK, CACHE],
            "no support for .* of the token count",
        ),
        (
            "is_causal",
            "slice",
            ["--inject-positions", MASK, "--inject-kv-cache=context=65"],
            "only 64 positions",
        ),
    ],
)
def test_what_a_cache_would_get_wrong_is_refused(tmp_path, capsys, mask, positions, passes, message):
    assert rewrite(tmp_path, handwritten(mask, positions), False, *passes) == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out.mlir").exists()


@pytest.mark.full
def test_the_worked_example():
    done = run_tool("python", Path(__file__).parents[2] / "examples" / "cache_foreign_ir.py")
    assert done.returncode == 0 and "largest difference" in done.stdout, done.stderr
