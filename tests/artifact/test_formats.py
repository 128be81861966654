"""What an earlier release stored still opens.

formats/N is a tiny random Llama as format version N wrote it, and formats/N.npy is transformers' logits for
the tokens 0 to 41. formats/1 has only the fields that a manifest must have, and formats/1-ring, a Mistral,
has all. They are never written again.
"""

from pathlib import Path

import numpy as np
import pytest

import kvpass
from kvpass.artifact.host import host_machine
from kvpass.artifact.manifest import FORMAT_VERSION
from support.matching import TINY_BOUND
from support.tiny_models import logits_in_phases

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.skipif(host_machine() != "x86_64", reason="the stored modules are x86-64 code")
@pytest.mark.parametrize("version", [*range(1, FORMAT_VERSION + 1), "1-ring"])
def test_each_format_version_runs(version):
    with kvpass.load(FORMATS / str(version)) as model:
        logits = logits_in_phases(model, list(range(42)))
    np.testing.assert_allclose(logits, np.load(FORMATS / f"{version}.npy"), rtol=0, atol=TINY_BOUND)


@pytest.mark.skipif(host_machine() != "x86_64", reason="the stored modules are x86-64 code")
def test_format_1_saves_restores_and_crops_its_ring(tmp_path):
    with kvpass.load(FORMATS / "1-ring") as model:
        with model.new_sequence() as sequence:
            sequence.extend(range(41))
            sequence.save(tmp_path / "saved")
        with model.restore(tmp_path / "saved") as sequence:
            logits = [sequence.extend([41])]
            sequence.truncate(10)
            logits.append(sequence.extend([10]))
    np.testing.assert_allclose(logits, np.load(FORMATS / "1-ring.npy")[[41, 10]], rtol=0, atol=TINY_BOUND)
