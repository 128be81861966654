"""`--compile-to torch|passes`: IR, and its weights under the names that it uses."""

import re
import shutil

import numpy as np
import pytest
import torch
from iree.runtime import ParameterIndex

import kvpass
from kvpass.artifact.user_cache import cached_folders
from kvpass.cli import opt
from kvpass.exporter import pipeline
from support.commands import run_kvpass, run_tool
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.quantised import CHECKPOINTS, dequantised
from support.tiny_models import load_reference, reference_logits


def archived(path):
    index, data = ParameterIndex(), np.fromfile(path, np.uint8)
    index.load(str(path))
    return {
        key: data[entry.file_storage[1] :][: entry.length].view(np.float32) for key, entry in index.items()
    }


def assert_holds(folder, model, name="model.irpa"):
    stored, state = archived(folder / name), model.state_dict()
    assert (
        set(stored) == set(re.findall(r'key = "([^"]*)"', (folder / "model.torch.mlir").read_text())) != set()
    )
    for key, values in stored.items():
        np.testing.assert_allclose(values, state[key].flatten(), rtol=0, atol=1e-7)


def test_a_quantised_checkpoint_is_dequantised(tmp_path):
    folder = kvpass.export_model(CHECKPOINTS / "gptq4-ordered", tmp_path / "ir", compile_to="torch")
    assert_holds(folder, load_reference(dequantised("gptq4-ordered", tmp_path / "plain")))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_merged(tiny, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(load_reference(base := tiny(dtype=torch.bfloat16)), config)
    tuned.save_pretrained(tmp_path / "adapter")
    folder = kvpass.export_model(base, tmp_path / "ir", adapter=tmp_path / "adapter", compile_to="torch")
    assert_holds(folder, tuned.merge_and_unload())


def test_an_artifact_keeps_its_own_weights(tiny, compiled, tmp_path, caplog):
    folder = shutil.copytree(compiled(tiny()), tmp_path / "out")
    kvpass.export_model(tiny(), folder, compile_to="torch")
    assert "the IR's weights are model.mlir.irpa" in caplog.text
    assert_holds(folder, load_reference(tiny()), "model.mlir.irpa")
    kvpass.load(folder).close()


def test_the_folder_takes_later_exports_and_keeps_the_users_files(tiny, tmp_path, monkeypatch, capsys):
    model = tiny(num_hidden_layers=1)
    folder = kvpass.export_model(model, compile_to="torch")
    assert cached_folders() == [folder]
    (folder / "cached.mlir").write_text("mine")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def interrupt(path, *_):
        path.write_text("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_parameters", interrupt)
        assert run_kvpass(capsys, "export", model, "-o", folder, "--compile-to", "torch")[0] == 130
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    kvpass.load(kvpass.export_model(model, folder)).close()
    assert (folder / "cached.mlir").read_text() == "mine"


def test_weights_with_no_ir_beside_them_are_the_users(tiny, tmp_path):
    (tmp_path / "model.irpa").write_text("mine")
    with pytest.raises(kvpass.KVPassError, match="is not a kvpass artifact"):
        kvpass.export_model(tiny(), tmp_path, compile_to="torch")


@pytest.mark.full
@pytest.mark.parametrize("name", ["awq", "mxfp4-gpt-oss", "deepseek_v3", "lfm2"])
def test_stock_tools_run_the_rewritten_ir(tiny, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = tiny(FAMILIES[name][0], **FAMILIES[name][1]) if name in FAMILIES else CHECKPOINTS / name
    kvpass.export_model(model, "ir", compile_to="passes", kv_dtype="f32", context=64)
    assert opt.main(["ir/model.passes.mlir", "--lower-attention", "-o", "low.mlir"]) == 0
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    module, places = ["--module=low.vmfb", "--parameters=model=ir/model.irpa"], "--input=3xi64=0,1,2"
    lists = ["--input=1x3xi64=0,1,2", places, places, "--input=3xi64=0,0,0"]
    for command in (
        ["iree-compile", "low.mlir", *target, "--iree-llvmcpu-target-cpu=host", "-o", "low.vmfb"],
        ["iree-run-module", *module, "--function=embedder", "--input=1x3xi64=5,6,7", "--output=@rows.npy"],
        ["iree-run-module", *module, "--function=decoder", "--input=@rows.npy", *lists, "--output=@out.npy"],
    ):
        assert (done := run_tool(*command)).returncode == 0, done.stderr
    reference = load_reference(model if name in FAMILIES else dequantised(name, tmp_path / "plain"))
    np.testing.assert_allclose(
        np.load("out.npy")[0], reference_logits(reference, [5, 6, 7]), rtol=0, atol=TINY_BOUND
    )
