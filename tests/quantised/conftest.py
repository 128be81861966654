import functools

import pytest

from support.quantised import dequantised


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """unpacked("awq") is a plain checkpoint with the weights that its packer's library gives."""
    return functools.cache(lambda name: dequantised(name, tmp_path_factory.mktemp(name)))
