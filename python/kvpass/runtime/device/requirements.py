"""Refuses a load that this host's CPU, or the target's kernels, cannot run."""

from collections.abc import Sequence
from pathlib import Path

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.integrity import export_command
from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError
from kvpass.runtime.device.sizes import Sizes


def check_host(folder: Path, manifest: Manifest, uris: Sequence[str]) -> None:
    target = manifest.target
    way_out = f"export it here: {export_command(folder, manifest, without=('arch',))}"
    if uris:
        raise KVPassError(
            "--device picks GPUs, but the artifact is for a CPU; --threads says how much of it to use"
        )
    if target.machine != host_machine():
        raise KVPassError(f"the artifact is for {target.machine}, not {host_machine()}; {way_out}")
    if missing := sorted(set(target.cpu_features) - host_cpu_features()):
        raise KVPassError(f"the artifact needs {', '.join(missing)}, which this CPU lacks; {way_out}")


def check_buffer_sizes(manifest: Manifest, sizes: Sizes) -> None:
    largest = max(each.byte_size * sizes.pages[each.pool] for each in manifest.paged)
    if 0 < manifest.target.largest_buffer <= largest:
        raise KVPassError(
            f"a layer's cache takes {largest / 2**30:.1f} GiB, which this target's kernels cannot reach; "
            "give a smaller --context, --max-sequences or --cache-memory, or export with more --devices"
        )
