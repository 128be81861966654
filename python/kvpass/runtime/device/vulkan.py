"""Opens IREE's Vulkan driver through lib/vulkan_signals.c, which mends a race between its threads."""

from functools import cache
from importlib.resources import files
from typing import Any

from kvpass.artifact.iree_runtime import rt

LOADER = files("kvpass").joinpath("runtime", "native", "vulkan_signals.so")


@cache
def _use_loader() -> None:
    if LOADER.is_file():  # a clone on PYTHONPATH has nothing built
        rt.parse_flags(f"--vulkan_libvulkan_search_path={LOADER}")


def create_driver() -> Any:
    _use_loader()
    return rt.create_hal_driver("vulkan")
