"""What an earlier release stored still opens.

formats/N is a tiny random Llama as the release that began format version N wrote it, and formats/N.npy is
transformers' logits for the tokens 0 to 41, or in format 2 to 95. formats/1-ring, a Mistral, has a ring.
They are never written again.
"""

import numpy as np
import pytest

import kvpass
from kvpass.artifact.manifest import FORMAT_VERSION
from support.matching import TINY_BOUND
from support.stored import FORMATS, needs_x86, stored_logits
from support.tiny_models import logits_in_phases


@needs_x86
@pytest.mark.parametrize("version", [*range(1, FORMAT_VERSION + 1), "1-ring"])
def test_each_format_version_runs(version):
    with kvpass.load(FORMATS / str(version)) as model:
        logits = logits_in_phases(model, list(range(42)))
    np.testing.assert_allclose(logits, stored_logits(version), rtol=0, atol=TINY_BOUND)


@needs_x86
def test_format_2_is_sized_at_load_and_forks_and_saves_its_pages(tmp_path):
    expected = np.load(FORMATS / "2.npy")
    with kvpass.load(FORMATS / "2", context=96, max_sequences=3) as model, model.new_sequence() as sequence:
        sequence.extend(range(70))
        sequence.save(tmp_path / "saved")
        for each in (sequence.fork(), model.restore(tmp_path / "saved"), sequence):
            logits = each.extend(range(70, 96), all_logits=True)
            np.testing.assert_allclose(logits, expected[70:], rtol=0, atol=TINY_BOUND)


@needs_x86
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
