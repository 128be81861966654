"""A checkpoint that comes with Python code."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import kvpass
from kvpass.exporter.options import ExportOptions
from kvpass.exporter.pipeline import rehearse
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.skeleton import build_skeleton
from kvpass.planning.placement import Placement
from kvpass.targets.choice import find_target
from support.commands import run_kvpass, run_tool
from support.matching import TINY_BOUND
from support.own_code import modeling_fused
from support.tiny_models import edit_config, logits_in_phases, random_ids, randomise, reference_logits

CLASSES = {
    "AutoConfig": "modeling_fused.FusedConfig",
    "AutoModelForCausalLM": "modeling_fused.FusedForCausalLM",
}


@pytest.fixture
def reference():
    model = modeling_fused.FusedForCausalLM(modeling_fused.FusedConfig())
    randomise(model, 0)
    return model


@pytest.fixture
def folder(reference, tmp_path, monkeypatch):
    """Its code leaves the file `ran` beside it when it is imported."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    folder = tmp_path / "checkpoint"
    reference.save_pretrained(folder)
    edit_config(folder, auto_map=CLASSES)
    code = Path(modeling_fused.__file__).read_text()
    (folder / "modeling_fused.py").write_text(f"{code}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    return folder


def test_it_is_not_run_without_trust(folder, tmp_path, capsys):
    status, _, error = run_kvpass(capsys, "export", folder)
    assert status == 2 and "--trust-remote-code" in error.splitlines()[-1]
    with pytest.raises(kvpass.KVPassError, match="True or False"):
        kvpass.export_model(folder, trust_remote_code="no")
    assert kvpass.plan(folder).kind == "mha"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.full), 2])
def test_with_trust_it_matches(folder, reference, tmp_path, capsys, devices):
    flags = ["--trust-remote-code", "--kv-dtype", "f32", "--devices", devices, "-o", tmp_path / "out"]
    status, _, log = run_kvpass(capsys, "export", folder, *flags)
    assert status == 0 and "no kernel takes" not in log and "stay whole" not in log, log
    ids = random_ids(42)
    with kvpass.load(tmp_path / "out") as model:
        np.testing.assert_allclose(
            logits_in_phases(model, ids), reference_logits(reference, ids), rtol=0, atol=TINY_BOUND
        )

    (tmp_path / "ran").unlink()
    status, _, error = run_kvpass(capsys, "verify", tmp_path / "out")
    assert status == 2 and "--trust-remote-code" in error and not (tmp_path / "ran").exists()
    assert run_kvpass(capsys, "verify", tmp_path / "out", "--trust-remote-code")[0] == 0


def test_changed_code_is_another_checkpoint(folder):
    before = find_checkpoint(folder, trust_remote_code=True).identity()
    with (folder / "modeling_fused.py").open("a") as file:
        file.write("# changed\n")
    assert find_checkpoint(folder, trust_remote_code=True).identity() != before


def test_a_type_that_transformers_knows_gets_transformers_code(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny(), tmp_path / "checkpoint")
    edit_config(folder, auto_map=CLASSES)
    status, _, log = run_kvpass(capsys, "export", folder, "--compile-to", "torch")
    assert status == 0 and "not run without --trust-remote-code" in log


@pytest.mark.full
def test_names_and_paths_stay_text(folder, reference, tmp_path, capsys):
    name = "a\" b' \\ @c {{ d }} %e 日本"
    code = (folder / "modeling_fused.py").read_text()
    code = code.replace(
        "self.w3 = nn.Linear(70, width, bias=False)", f"setattr(self, {name!r}, nn.Linear(70, width, False))"
    )
    (folder / "modeling_fused.py").write_text(code.replace("self.w3(", f"getattr(self, {name!r})("))
    tensors = {key.replace("w3", name): each for key, each in reference.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    folder, output = folder.rename(tmp_path / f"in {name}"), tmp_path / f"out $(false) {name}"
    flags = [folder, "--trust-remote-code", "--kv-dtype", "f32", "--devices", 2, "-o", output]

    assert run_kvpass(capsys, "export", *flags, "--compile-to", "torch")[0] == 0
    assert run_tool("kvpass-opt", output / "model.torch.mlir", "--raise-attention").returncode == 0
    for command in (["export", *flags], ["rebuild", output]):
        status, _, log = run_kvpass(capsys, *command)
        assert status == 0, log
        done = run_tool("iree-run-module", "--flagfile=prefill.flags", "--output=@logits.npy", cwd=output)
        assert done.returncode == 0, done.stderr
        expected = reference_logits(reference, range(64))[-1:]
        np.testing.assert_allclose(np.load(output / "logits.npy"), expected, rtol=0, atol=TINY_BOUND)


def test_it_is_traced_before_its_weights_are_there(folder):
    checkpoint = find_checkpoint(folder, trust_remote_code=True)
    (folder / "model.safetensors").unlink()
    rehearse(checkpoint, ExportOptions(Placement(), find_target("cpu", None), "checkpoint", kernels=True))


@pytest.mark.parametrize("has_old_name", [False, True])
def test_a_model_class_alone_comes_from_its_own_folder(folder, tiny, tmp_path, has_old_name):
    for name in ("base", "tuned"):
        shutil.copytree(tiny(), tmp_path / name)
        code = f"import transformers\nclass Model(transformers.LlamaForCausalLM):\n    origin = {name!r}\n"
        (tmp_path / name / "own.py").write_text(code)
    old_name = {"_name_or_path": str(tmp_path / "base")} if has_old_name else {}
    edit_config(tmp_path / "tuned", auto_map={"AutoModelForCausalLM": "own.Model"}, **old_name)
    checkpoint = find_checkpoint(tmp_path / "tuned", trust_remote_code=True)
    assert build_skeleton(checkpoint, stops_at_rope_switch=False).origin == "tuned"
