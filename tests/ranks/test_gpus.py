"""GPU ranks. They run only on the simulated CUDA driver, with a stand-in for NCCL."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvpass
from support.matching import TINY_BOUND
from support.ranks import launch
from support.simulated_cuda import TOOL, driver
from support.tiny_models import load_reference, random_ids, reference_logits

SESSION = """
import sys, numpy as np, kvpass
ids = np.load(sys.argv[2]).tolist()
with kvpass.load(sys.argv[1]) as model:
    with model.new_sequence() as sequence:
        logits = [sequence.extend(run, all_logits=True) for run in (ids[:5], ids[5:8], ids[8:9], ids[9:])]
    answer = [each.id for each in model.generate(ids, max_tokens=2)]
np.savez(sys.argv[3], logits=np.concatenate(logits), answer=answer)
"""


def test_other_gpus_have_no_collectives(tiny):
    with pytest.raises(kvpass.KVPassError, match="not --target vulkan; without it, --devices"):
        kvpass.export_model(tiny(), target="vulkan", devices=2, distributed=True)


@pytest.mark.full
def test_hip_ranks_compile(tiny, compiled):
    artifact = compiled(tiny(num_hidden_layers=1), target="hip", devices=2, distributed=True)
    for rank in range(2):
        assert b"hal.channel.create" in (artifact / f"rank{rank}.vmfb").read_bytes()
        source = gzip.decompress((artifact / f"rank{rank}.mlir.gz").read_bytes()).decode()
        assert "flow.collective.all_reduce" in source and "kvpass_exchange" not in source


@pytest.fixture(scope="module")
def nccl_folder(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nccl"), Path(__file__).with_name("stand_in_nccl.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnccl.so.2", source, driver()._name], check=True
    )
    return folder


@pytest.mark.full
@pytest.mark.parametrize("split", ["heads", "tokens", "layers"])
def test_simulated_cuda_ranks_match(tiny, compiled, nccl_folder, tmp_path, split):
    checkpoint, ids = tiny(num_key_value_heads=3), random_ids(10)
    artifact = compiled(checkpoint, target="cuda", devices=2, split=split, distributed=True)
    np.save(tmp_path / "ids.npy", ids)
    session = [sys.executable, "-c", SESSION, artifact, tmp_path / "ids.npy", tmp_path / "found.npz"]
    commands = [[sys.executable, TOOL, "--log", tmp_path / f"{rank}.log", *session] for rank in range(2)]
    assert launch(commands, LD_LIBRARY_PATH=str(nccl_folder), STAND_IN_NCCL_FOLDER=str(nccl_folder))[0] == 0

    found = np.load(tmp_path / "found.npz")
    expected = reference_logits(load_reference(checkpoint), ids + found["answer"].tolist())
    np.testing.assert_allclose(found["logits"], expected[:10], rtol=0, atol=TINY_BOUND)
    assert expected[9:11].argmax(-1).tolist() == found["answer"].tolist()
