"""Opens the GPUs that an artifact runs on."""

from collections.abc import Sequence
from typing import Any

from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError, one_line

_NEEDS = {
    "vulkan": "a Vulkan driver",
    "cuda": "NVIDIA's driver",
    "hip": "ROCm's HIP runtime",
    "metal": "macOS, and IREE's runtime built for it",
}
_SOFTWARE_RENDERERS = ("llvmpipe", "SwiftShader")
_TRIAL_BYTES = 2**28  # within any device's limit for one buffer


def _default_uris(target: str, driver: Any, count: int) -> list[str]:
    found = driver.query_available_devices()
    real = [number for number, each in enumerate(found) if not each["name"].startswith(_SOFTWARE_RENDERERS)]
    if not found:
        raise KVPassError(
            f"the artifact is for {target}, but there is no such device here; it needs {_NEEDS[target]}"
        )
    if not real:  # one software device stands for any number, as one CPU does
        return [f"{target}://0"] * count
    if len(real) < count:
        raise KVPassError(
            f"the artifact is for {count} devices, but {target} finds {len(real)}; export it with "
            f"--devices {len(real)}, or name one more than once with --device"
        )
    return [f"{target}://{number}" for number in real[:count]]


def _open(driver: Any, target: str, uri: str) -> Any:
    """Any target's devices may be named by their numbers, which IREE's Vulkan driver does not take."""
    found = {f"{target}://{number}": each for number, each in enumerate(driver.query_available_devices())}
    try:
        return driver.create_device(found[uri]) if uri in found else driver.create_device_by_uri(uri)
    except (RuntimeError, ValueError, IndexError) as error:
        present = ", ".join(f"{name} ({each['name']})" for name, each in found.items()) or "none"
        raise KVPassError(f"cannot open {uri}; there is {present}: {one_line(error)}") from error


def open_gpus(target: str, count: int, uris: Sequence[str]) -> list[Any]:
    if target not in _NEEDS:
        raise KVPassError(f"the artifact is for the target {target!r}, which needs a newer kvpass")
    if uris and len(uris) != count:
        raise KVPassError(
            f"the artifact is for {count} devices, so give --device {count} times, not {len(uris)}"
        )
    if wrong := [uri for uri in uris if not isinstance(uri, str) or uri.partition("://")[0] != target]:
        raise KVPassError(
            f"the artifact is for {target}, so --device must be like {target}://0, not {wrong[0]!r}"
        )
    try:
        driver = rt.create_hal_driver(target)
        uris = uris or _default_uris(target, driver, count)
    except (RuntimeError, ValueError) as error:
        raise KVPassError(
            f"the artifact is for {target}, which needs {_NEEDS[target]}: {one_line(error)}"
        ) from error
    # Once each: two Vulkan devices wake each other's queues in a race, which Mesa reports as a lost device.
    opened = {uri: _open(driver, target, uri) for uri in dict.fromkeys(uris)}
    return [opened[uri] for uri in uris]


def try_allocating(devices: Sequence[Any], manifest: Manifest, pages: Sequence[int]) -> None:
    """If a load runs out of memory, IREE frees what its queued copies still use, and the driver crashes."""
    needs = [(devices[each.device], each.byte_size * pages[each.pool]) for each in manifest.paged]
    if all(each is devices[0] for each in devices):  # otherwise their shares of the weights are not known
        needs.append((devices[0], manifest.weight_bytes))
    memory, usage = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
    held = [
        device.allocator.allocate_buffer(memory, usage, min(size - at, _TRIAL_BYTES))
        for device, size in needs
        for at in range(0, size, _TRIAL_BYTES)
    ]
    held.clear()
