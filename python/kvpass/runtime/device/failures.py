"""Turns IREE's errors into refusals."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvpass.artifact.manifest import Manifest
from kvpass.cache_spec import bytes_per_device
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.sizes import Sizes

_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_|HOST_)?MEMORY|OutOfMemory"


@dataclass(frozen=True)
class Failures:
    """What a refusal needs to know of the load."""

    folder: Path
    manifest: Manifest
    sizes: Sizes

    def refusal(self, what: str, error: Exception, way_out: str = "") -> KVPassError:
        if not re.search(_OUT_OF_MEMORY, str(error)):
            return KVPassError(f"{what}: {one_line(error)}{way_out}")
        manifest = self.manifest
        cache = max(bytes_per_device(self.sizes.pages, manifest.page_bytes)) / 2**20
        weights = manifest.weight_bytes / manifest.interface.devices / 2**20
        return KVPassError(
            f"there is too little memory: the plan gives a device {cache:,.0f} MiB of cache "
            f"and about {weights:,.0f} MiB of weights; "
            "give a smaller --context, --max-sequences or --cache-memory, or export with more --devices"
        )
