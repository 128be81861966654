import functools
import os

import pytest

from kvpass.errors import KVPassError
from kvpass.runtime.device.gpus import Gpus
from support.simulated_cuda import simulated


@pytest.fixture(scope="session")
def on_vulkan(compiled):
    """`compiled`, for Vulkan. Mesa's software driver will do."""
    try:
        Gpus("vulkan", 1, [])
    except KVPassError as error:
        (pytest.fail if os.environ.get("KVPASS_REQUIRE_VULKAN") else pytest.skip)(
            f"no Vulkan device (Debian's mesa-vulkan-drivers has one): {error}"
        )
    return functools.partial(compiled, target="vulkan")


@pytest.fixture
def on_cuda(compiled):
    """`compiled`, for CUDA, with the stand-in driver's default cards. `simulated` gives others."""
    with simulated():
        yield functools.partial(compiled, target="cuda")
