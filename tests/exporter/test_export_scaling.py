"""What keeps an export for many devices quick: no copy for each pair, and equal ranks compiled once."""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import kvpass
from kvpass.exporter import ranks
from kvpass.exporter.rebuild import rebuild
from kvpass.ir.graph import nested_ops
from kvpass.ir.symbols import find_function
from kvpass.targets.iree_passes.await_writes import AwaitWrites
from support.matching import TINY_BOUND
from support.ranks import launch
from support.tiny_models import load_reference, random_ids, reference_logits

LAYERS, DEVICES = 2, 3
EVEN = {"num_key_value_heads": 3, "intermediate_size": 96, "vocab_size": 192}


class CompiledEnoughError(Exception):
    pass


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.full)])
def test_a_reduction_on_one_host_copies_nothing_and_ends_each_submission(tiny, tmp_path, monkeypatch, family):
    found = {}

    def observe(self, module):
        function = find_function(module, "forward_embeddings")
        submissions = nested_ops(function, "stream.cmd.execute")
        found["devices"] = [
            int(re.search(r"@d(\d)", str(op.attributes["affinity"]))[1]) for op in submissions
        ]
        found["flushes"] = len(nested_ops(function, "stream.cmd.flush"))
        raise CompiledEnoughError

    monkeypatch.setattr(AwaitWrites, "run", observe)
    with pytest.raises(CompiledEnoughError):
        kvpass.export_model(tiny(family, **EVEN), tmp_path / "artifact", devices=DEVICES)
    # Two for each layer and one for the output head. Device 0 then joins the logits, which may be copied.
    assert Counter(found["devices"]) == {0: 2 * LAYERS + 2, 1: 2 * LAYERS + 1, 2: 2 * LAYERS + 1}
    assert found["flushes"] < DEVICES


@pytest.mark.parametrize(
    ("options", "compiled"),
    [({"devices": 3}, [0, 1]), pytest.param({"shares": "1,1,2"}, [0, 1, 2], marks=pytest.mark.full)],
    ids=str,
)
def test_equal_ranks_are_compiled_once(tiny, tmp_path, monkeypatch, options, compiled):
    outputs = []

    def write_ir(module, target, output, meanwhile):
        meanwhile()
        outputs.append(output.name)
        for path in (output, output.with_suffix(".mlir.gz")):
            path.write_text(module.get_asm())

    monkeypatch.setattr(ranks, "compile_module", write_ir)
    folder = kvpass.export_model(tiny(**EVEN), tmp_path / "artifact", distributed=True, **options)
    assert outputs == [f"rank{rank}.vmfb" for rank in compiled]
    for suffix, distinct in {"vmfb": len(compiled), "mlir.gz": len(compiled), "irpa": DEVICES}.items():
        assert len({(folder / f"rank{rank}.{suffix}").read_bytes() for rank in range(DEVICES)}) == distinct


@pytest.mark.full
def test_ranks_that_share_a_module_match_also_when_rebuilt(tiny, tmp_path):
    checkpoint, ids = tiny(**EVEN), [*range(0, 192, 3), *random_ids(10)]  # from every rank's vocabulary
    options = {"devices": DEVICES, "distributed": True, "kv_dtype": "f32", "max_sequences": 3}
    folder = kvpass.export_model(checkpoint, tmp_path / "artifact", **options)
    rebuild(folder)
    assert (folder / "rank1.vmfb").read_bytes() == (folder / "rank2.vmfb").read_bytes()
    np.save(tmp_path / "ids.npy", ids)
    command = [sys.executable, Path(__file__).parents[1] / "ranks" / "session.py", folder, tmp_path]
    assert launch([command] * DEVICES) == (0, "", "")
    expected = reference_logits(load_reference(checkpoint), ids)[:70]
    np.testing.assert_allclose(np.load(tmp_path / "found.npz")["phases"], expected, rtol=0, atol=TINY_BOUND)
