"""What an export writes, reuses and refuses."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kvpass
from kvpass.artifact.folder import writing_artifact
from kvpass.exporter import pipeline
from kvpass.exporter.options import ExportOptions, export_hash
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.planning.placement import Placement
from kvpass.targets.cpu.target import find_architecture
from kvpass.weights.fold import FoldWeights
from support.commands import run_kvpass, run_tool
from support.matching import assert_matches
from support.tiny_models import edit_config, load_reference


@pytest.fixture
def own_checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "checkpoint")


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit_weights(folder, change):
    tensors = {
        key: each.clone() for key, each in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_the_module_entry_point_logs_its_progress_and_prints_the_folder(tiny, tmp_path):
    done = run_tool("python", "-m", "kvpass.export", tiny(), "-o", tmp_path / "out", "--kv-repeat", 3)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'out'}\n")
    for line in (
        "2 attention layers with 6 query heads and 2 KV heads",
        "device 0: 48.00 KiB",
        "exported in",
    ):
        assert line in done.stderr
    assert "inject-" not in done.stderr and "replicate-" not in done.stderr
    manifest = manifest_of(tmp_path / "out")
    assert (manifest["original_kv_heads"], manifest["effective_kv_heads"]) == (2, 6)
    assert manifest["tool_versions"]["iree-base-compiler"].startswith("3.")


def test_exports_are_found_again_and_never_collide(tiny, monkeypatch):
    plain, repeated = kvpass.export_model(tiny()), kvpass.export_model(tiny(), kv_repeat=3)
    assert plain != repeated
    assert [manifest_of(each)["effective_kv_heads"] for each in (plain, repeated)] == [2, 6]
    monkeypatch.setattr(pipeline, "run_pipeline", lambda *_: pytest.fail("exported again"))
    assert kvpass.export_model(tiny()) == plain
    assert kvpass.export_model(tiny(), repeated, kv_repeat=3) == repeated


def test_the_hash_covers_every_option_and_the_tools(monkeypatch):
    base = ExportOptions(Placement(), find_architecture("portable"), "checkpoint", kernels=True)
    placements = {
        "devices": 2,
        "split": "tokens",
        "kv_repeat": 2,
        "context": 9,
        "max_sequences": 2,
        "kv_dtype": "f32",
    }
    variants = [replace(base, placement=Placement(**{key: value})) for key, value in placements.items()]
    variants += [base, replace(base, weights="f16"), replace(base, kernels=False)]
    variants.append(replace(base, target=replace(base.target, arch="other")))
    hashes = [export_hash("model", each) for each in variants] + [export_hash("another", base)]
    monkeypatch.setattr("importlib.metadata.version", lambda tool: "0")
    assert len({*hashes, export_hash("model", base)}) == len(hashes) + 1


def test_a_checkpoint_is_known_by_its_contents(tiny, own_checkpoint):
    identities = [find_checkpoint(own_checkpoint).identity()]
    assert identities == [find_checkpoint(tiny()).identity()]
    edit_weights(own_checkpoint, lambda tensors: tensors["model.norm.weight"][3].add_(1))
    identities.append(find_checkpoint(own_checkpoint).identity())
    edit_config(own_checkpoint, rms_norm_eps=0.5)
    assert len({*identities, find_checkpoint(own_checkpoint).identity()}) == 3


def test_another_export_replaces_an_artifact_only_when_it_is_whole(tiny, compiled, tmp_path, monkeypatch):
    folder = shutil.copytree(compiled(tiny()), tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "compile_module", interrupt)
        kvpass.export_model(tiny(), folder, context=50)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    kvpass.export_model(tiny(), folder, context=50)
    assert manifest_of(folder)["interface"]["context"] == 50
    assert (folder / "notes.txt").read_text() == "mine"
    assert {path.name for path in folder.iterdir()} == set(before)


def test_a_failure_among_the_weights_stops_the_compiler(tiny, tmp_path, monkeypatch):
    started = []

    class Watched(subprocess.Popen):
        def __enter__(self):
            started.append(self)
            return self

    def fail(*_):
        raise kvpass.KVPassError("a weight is unreadable")

    monkeypatch.setattr(subprocess, "Popen", Watched)
    monkeypatch.setattr(FoldWeights, "write_archive", fail)
    with pytest.raises(kvpass.KVPassError, match="a weight is unreadable"):
        kvpass.export_model(tiny(num_hidden_layers=1), tmp_path / "out")
    assert started[-1].args[0].name == "iree-compile" and started[-1].returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()


def test_a_users_file_is_not_replaced_by_one_of_the_same_name(tiny, compiled, tmp_path):
    folder = shutil.copytree(compiled(tiny()), tmp_path / "out")
    (folder / "tokenizer.json").write_text("mine")
    with (
        pytest.raises(kvpass.KVPassError, match=r"tokenizer\.json is not kvpass's file"),
        writing_artifact(folder) as new,
    ):
        (new / "tokenizer.json").write_text("new")
    assert (folder / "tokenizer.json").read_text() == "mine"
    kvpass.load(folder).close()


def test_a_damaged_artifact_is_not_reused_and_the_working_folder_may_be_the_output(
    tiny, compiled, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(compiled(tiny()), tmp_path / "out"))
    Path("model.irpa").write_bytes(Path("model.irpa").read_bytes()[::-1])
    with pytest.raises(kvpass.KVPassError, match="export the model again"):
        kvpass.load(".")
    kvpass.load(kvpass.export_model(tiny(), ".", kv_dtype="f32")).close()


def test_one_f32_tensor_does_not_widen_the_others(tiny, compiled, tmp_path):
    folder = shutil.copytree(tiny(dtype=torch.float16), tmp_path / "checkpoint")
    edit_weights(folder, lambda tensors: tensors.update({"model.norm.weight": torch.rand(48)}))
    assert_matches(compiled, folder)
    assert (compiled(folder) / "model.irpa").stat().st_size < 0.6 * (
        compiled(tiny()) / "model.irpa"
    ).stat().st_size


def test_a_checkpoint_in_shards(tiny, tmp_path):
    load_reference(tiny()).save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / "adapter.safetensors").write_text("not loaded")
    assert list(find_checkpoint(tmp_path).weight_files) == sorted(tmp_path.glob("model-*.safetensors")) != []
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(kvpass.KVPassError, match="not a file beside it"):
        find_checkpoint(tmp_path)


def test_a_folder_of_other_files_is_left_alone(own_checkpoint):
    with pytest.raises(kvpass.KVPassError, match="is not a kvpass artifact"):
        kvpass.export_model(own_checkpoint, own_checkpoint)
    assert (own_checkpoint / "model.safetensors").exists()


def test_stopping_early_writes_ir_and_verbose_shows_the_passes(tiny, tmp_path, capsys):
    for compile_to in ("torch", "passes"):
        status, _, log = run_kvpass(
            capsys, "export", tiny(), "-o", tmp_path / "ir", "--compile-to", compile_to, "--verbose"
        )
        assert status == 0
    assert "raise-attention: 2 attention blocks of 6 query / 2 KV heads" in log
    traced, rewritten = (
        (tmp_path / "ir" / f"model.{compile_to}.mlir").read_text() for compile_to in ("torch", "passes")
    )
    assert "torch.aten.softmax" in traced and "kvpass.attention" not in traced
    assert rewritten.count('"kvpass.attention"') == 2
    assert 'key = "model.layers.1.mlp.up_proj.weight"' in traced and "dense_resource" not in traced
    assert not (tmp_path / "ir" / "model.vmfb").exists()


def test_a_config_as_an_editor_saves_it_and_bin_weights(own_checkpoint, compiled, tiny):
    path = own_checkpoint / "config.json"
    values = json.loads(path.read_text()) | {"num_key_value_heads": 2.0, "dtype": "bfloat16"}
    path.write_bytes(
        json.dumps(dict(reversed(values.items())), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    torch.save(
        safetensors.torch.load_file(tiny() / "model.safetensors"), own_checkpoint / "pytorch_model.bin"
    )
    (own_checkpoint / "model.safetensors").unlink()
    shutil.copy(tiny(dtype=torch.bfloat16) / "model.safetensors", own_checkpoint / "unrelated.safetensors")
    assert_matches(lambda _: compiled(own_checkpoint), tiny())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-repeat", 2], "the factors that fit are 1, 3"),
        (["--context", 0], "--context must be a whole number"),
        (["--weights", "int3"], "--weights must be one of checkpoint, f32, f16, bf16"),
        (["--target", "tpu"], "--target must be one of cpu"),
        (["--arch", "z80"], "--arch must be one of"),
        (["--compile-to", "llvm"], "--compile-to must be one of torch, passes, vmfb"),
    ],
)
def test_bad_options(tiny, tmp_path, capsys, flags, message):
    status, out, err = run_kvpass(capsys, "export", tiny(), "-o", tmp_path / "out", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no weights"),
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x10" * 99), "cannot load the weights"),
        (
            lambda folder: edit_weights(folder, lambda tensors: tensors.pop("model.norm.weight")),
            "lacks model.norm.weight",
        ),
        (
            lambda folder: edit_config(folder, num_key_value_heads=3),
            r"\[16, 48\] in the checkpoint, but the config",
        ),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "no use for model.layers.1."),
        (
            lambda folder: edit_weights(
                folder, lambda tensors: tensors.update({"lm_head.bias": torch.ones(101)})
            ),
            "no use for lm_head.bias",
        ),
        (lambda folder: edit_config(folder, model_type="homemade"), "no model of type 'homemade'"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "hqq quantisation"),
    ],
)
def test_bad_checkpoints(own_checkpoint, damage, message):
    damage(own_checkpoint)
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(own_checkpoint)


def test_weights_that_f16_cannot_hold(own_checkpoint):
    edit_weights(own_checkpoint, lambda tensors: tensors["lm_head.weight"][0, 0].fill_(1e6))
    with pytest.raises(kvpass.KVPassError, match=r"lm_head\.weight has values too large for f16"):
        kvpass.export_model(own_checkpoint, weights="f16")


@pytest.mark.parametrize(
    ("model_type", "config", "options", "message"),
    [
        ("gpt2", {}, {"context": 97}, "learned only 96 positions; use --context 96"),
        ("gptj", {"rotary_dim": 4}, {"context": 97}, "only 96 positions; use --context 96"),
        ("mpt", {"max_seq_len": 96}, {"context": 97}, "another path for 97 tokens"),
        (
            "falcon",
            {"alibi": True},
            {"context": 400},
            "ALiBi bias to bf16, so it is not in proportion to the distance",
        ),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, {}, "no support for aten.cumsum across tokens"),
        ("mistral", {"sliding_window": 32768}, {"context": 131072}, "too long to check"),
    ],
)
def test_models_that_would_be_wrong(tiny, model_type, config, options, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(tiny(model_type, **config), **options)


def test_finding_an_export_again_reads_no_weights(own_checkpoint, tmp_path, monkeypatch):
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        "hashlib.file_digest", lambda file, name: read.append(Path(file.name).name) or file_digest(file, name)
    )

    def reads_weights():
        read.clear()
        found.add(kvpass.export_model(own_checkpoint, kv_dtype="f32"))
        return "model.safetensors" in read

    found = set()
    assert [reads_weights(), reads_weights()] == [True, False]
    (own_checkpoint / "model.safetensors").touch()
    assert [reads_weights(), reads_weights()] == [True, False] and len(found) == 1
    before = (path := own_checkpoint / "model.safetensors").stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    monkeypatch.setattr(pipeline, "run_pipeline", lambda *_: None)
    assert reads_weights() and len(found) == 2


def test_a_failed_trace_is_short_and_no_export_touches_the_root_logger(tiny, tmp_path):
    program = """
import logging, sys, kvpass
from transformers.models.llama.modeling_llama import LlamaMLP
kvpass.export_model(*sys.argv[1:], compile_to="torch")
LlamaMLP.forward = lambda self, x: x if x.sum() > 0 else -x
try:
    kvpass.export_model(*sys.argv[1:], compile_to="torch")
except kvpass.KVPassError as error:
    print(error, logging.getLogger().handlers, logging.getLogger().level)
"""
    done = run_tool("python", "-c", program, tiny(), tmp_path)
    assert done.stdout.startswith("cannot trace the model") and done.stdout.endswith(" [] 30\n")
    assert (done.stdout.count("\n"), done.stderr) == (1, "")
