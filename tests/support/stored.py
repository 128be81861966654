"""Artifacts that are kept as test data. They are only for tests that their formats still open."""

from pathlib import Path

import numpy as np
import pytest

from kvpass.artifact.host import host_machine

FORMATS = Path(__file__).parents[1] / "artifact" / "formats"

needs_x86 = pytest.mark.skipif(host_machine() != "x86_64", reason="the stored modules are x86-64 code")


def stored_logits(name):
    """transformers', for the tokens 0 to 41."""
    return np.load(FORMATS / f"{name}.npy")[:42]
