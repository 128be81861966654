"""The commands of docs/compiler.md, as they are written, against transformers."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
import torch

import kvpass
from kvpass.cli import opt
from kvpass.cli.main import main
from support.commands import run_tool
from support.matching import TINY_BOUND
from support.tiny_models import (
    changed_copy,
    edit_config,
    load_reference,
    logits_in_phases,
    random_ids,
    reference_logits,
)

ROOT = Path(__file__).parents[2]
MODEL, IDS = "HuggingFaceTB/SmolLM2-135M-Instruct", [504, 6376, 314]


@pytest.fixture(autouse=True)
def in_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def commands_of(section):
    text = (ROOT / "docs" / "compiler.md").read_text(encoding="utf-8").replace("\\\n", " ")
    lines = re.findall(r"(?m)^    (\S.*)", text.split(f"\n## {section}\n")[1].split("\n## ")[0])
    assert lines
    return list(map(shlex.split, lines))


def run(commands, model):
    for program, *words in commands:
        words = [str(model) if word == MODEL else word for word in words]
        if program.startswith("kvpass"):
            assert (main if program == "kvpass" else opt.main)(words) == 0
        elif program == "gzip":
            subprocess.run([program, *words], check=True)
        else:
            assert (done := run_tool(program, *words)).returncode == 0, done.stderr


def decoded_logits(ids):
    """Of ir/cached.vmfb: a prompt, and then a token at a time."""
    config, index = rt.Config("local-sync"), rt.ParameterIndex()
    index.load("ir/model.irpa")
    *_, module = rt.load_vm_modules(
        rt.create_io_parameters_module(config.vm_instance, index.create_provider("model")),
        rt.create_hal_module(config.vm_instance, config.device),
        rt.VmModule.copy_buffer(config.vm_instance, Path("ir/cached.vmfb").read_bytes()),
        config=config,
    )
    calls = [np.arange(3), *np.arange(3, len(ids))[:, None]]
    results = [
        module.decoder(module.embedder(np.array(ids)[None, at]), at[None], at, at - at[0], 0 * at)
        for at in calls
    ]
    return np.concatenate([each.to_host()[0].copy() for each in results])


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.full)])
def test_from_ir_to_logits(tiny, is_real):
    config = {
        "dtype": torch.bfloat16,
        "tie_word_embeddings": True,
        "num_hidden_layers": 1,
        "vocab_size": 6400,
    }
    model, bound = (MODEL, 2e-3) if is_real else (tiny(**config), TINY_BOUND)
    run(commands_of("From IR to logits"), model)
    expected = reference_logits(load_reference(model), ids := [*IDS, 7, 90])
    np.testing.assert_allclose(np.load("logits.npy"), expected[None, 2:3], rtol=0, atol=bound)
    np.testing.assert_allclose(decoded_logits(ids), expected, rtol=0, atol=bound)


def test_the_example_pass_makes_a_mistral_of_a_llama(tiny, tmp_path):
    llama = tiny(num_hidden_layers=1, max_position_embeddings=2048)
    by_hand, export = commands_of("Your own pass")
    run([commands_of("From IR to logits")[0], by_hand, [*export, "--kv-dtype=f32"]], llama)
    assert Path("ir/windowed.mlir").read_text().count("window = 8") == 1

    mistral, ids = changed_copy(llama, tmp_path / "mistral", lambda tensors: None), random_ids(42)
    edit_config(mistral, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=8)
    with kvpass.load("windowed") as model:
        logits, sizes = logits_in_phases(model, ids), model.cache_bytes
    np.testing.assert_allclose(
        logits, reference_logits(load_reference(mistral), ids), rtol=0, atol=TINY_BOUND
    )
    assert sizes == list(kvpass.plan(mistral, kv_dtype="f32").cache_bytes)
    assert sizes[0] < kvpass.plan(llama, kv_dtype="f32").cache_bytes[0] / 2

    with kvpass.load("windowed") as model, model.new_sequence() as sequence:
        sequence.extend(ids)
        sequence.save("cache.safetensors")
    manifest = json.loads(Path("windowed/manifest.json").read_text())
    Path("windowed/manifest.json").write_text(json.dumps(manifest | {"changes": ""}))  # as without the pass
    with kvpass.load("windowed") as model, pytest.raises(kvpass.KVPassError, match="from another model"):
        model.restore("cache.safetensors")


@pytest.mark.full
def test_flags_and_then_an_edit(tiny):
    run(commands_of("IREE flags"), tiny())
    assert list(Path("dispatches").glob("*.mlir"))
    unpack, *others = commands_of("Editing an artifact")
    run([unpack], None)
    Path("smol/model.mlir").write_text(Path("smol/model.mlir").read_text() + "// edited\n")
    run(others, None)
    assert json.loads(Path("smol/manifest.json").read_text())["options"]["iree_flag"] == [
        "--iree-llvmcpu-loop-unrolling",
        "--iree-llvmcpu-loop-interleaving",
    ]
