"""What an earlier release stored still opens.

formats/N is a tiny random Llama as format version N wrote it, and formats/N.npy is transformers' logits for
the tokens 0 to 41. They are never written again.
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
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_runs(version):
    with kvpass.load(FORMATS / str(version)) as model:
        logits = logits_in_phases(model, list(range(42)))
    np.testing.assert_allclose(logits, np.load(FORMATS / f"{version}.npy"), rtol=0, atol=TINY_BOUND)
