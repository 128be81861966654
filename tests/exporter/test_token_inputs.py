"""Models that look their token ids up more than once, as for per-layer embeddings."""

import numpy as np
import pytest
import torch
from iree.runtime import ParameterIndex
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextModel

import kvpass
from kvpass.artifact.manifest import read_manifest
from support.commands import run_tool
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.tiny_models import VOCABULARY, load_reference, reference_logits

GEMMA4 = FAMILIES["gemma4"][1]
IDS = [3, VOCABULARY - 1, 0, 57]


@pytest.mark.full
def test_every_entry_point_and_the_tables_size(tiny, compiled, tmp_path):
    folder = tiny("gemma4_text", dtype=torch.bfloat16, **GEMMA4)
    artifact, expected = compiled(folder, devices=2), reference_logits(load_reference(folder), IDS)
    columns = GEMMA4["num_hidden_layers"] * GEMMA4["hidden_size_per_layer_input"]
    assert read_manifest(artifact).interface.embedding_width == 48 + columns

    def call(function, *inputs):
        files = ["--module=model.vmfb", "--parameters=model=model.irpa", *["--device=local-sync"] * 2]
        given = [f"--function={function}", *(f"--input={each}" for each in inputs)]
        done = run_tool(
            "iree-run-module", *files, *given, f"--output=@{tmp_path}/{function}.npy", cwd=artifact
        )
        assert done.returncode == 0, done.stderr
        return np.load(tmp_path / f"{function}.npy")

    ids, lists = ",".join(map(str, IDS)), ["4xi64=0", *["4xi64=0,1,2,3"] * 3]
    call("embed", f"4xi64={ids}")
    for logits in (
        call("forward", f"4xi64={ids}", *lists),
        call("forward_embeddings", f"@{tmp_path}/embed.npy", *lists),
    ):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
    assert call("run_initialize", f"1x4xi64={ids}").item() == expected[-1].argmax()

    stored = ParameterIndex()
    stored.load(str(artifact / "model.irpa"))
    sizes = [entry.length for key, entry in stored.items() if "embed_tokens_per_layer" in key]
    assert (
        len(sizes) == 2 and max(sizes) <= 64 * columns * 2
    )  # half the rows each, in whole panels of 16 bits


def test_a_lookup_of_earlier_tokens_is_refused(tiny, tmp_path, monkeypatch):
    look_up = Gemma4TextModel.get_per_layer_inputs
    monkeypatch.setattr(
        Gemma4TextModel,
        "get_per_layer_inputs",
        lambda self, ids, _: look_up(self, ids.cumsum(1) % VOCABULARY),
    )
    folder = tiny("gemma4_text", **GEMMA4)
    with pytest.raises(kvpass.KVPassError, match=r"kvpass has no support for aten\.cumsum across tokens"):
        kvpass.export_model(folder, tmp_path / "out", compile_to="passes")
