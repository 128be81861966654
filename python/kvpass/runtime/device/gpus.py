"""Opens the GPUs that an artifact runs on."""

from collections.abc import Callable, Sequence
from typing import Any

from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device import cuda, vulkan

_NEEDS = {
    "vulkan": "a Vulkan driver",
    "cuda": "NVIDIA's driver",
    "hip": "ROCm's HIP runtime",
    "metal": "macOS, and IREE's runtime built for it",
}
_DRIVERS: dict[str, Callable[[], Any]] = {"cuda": cuda.create_driver, "vulkan": vulkan.create_driver}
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


def _check_uris(target: str, count: int, uris: Sequence[str]) -> None:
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


class Gpus:
    """An artifact's devices. On CUDA, whatever allocates or frees must first `select` one."""

    def __init__(self, target: str, count: int, uris: Sequence[str]) -> None:
        _check_uris(target, count, uris)
        self._is_cuda = target == "cuda"
        try:
            driver = _DRIVERS[target]() if target in _DRIVERS else rt.create_hal_driver(target)
            self._uris = uris or _default_uris(target, driver, count)
        except (RuntimeError, ValueError, OSError) as error:
            raise KVPassError(
                f"the artifact is for {target}, which needs {_NEEDS[target]}: {one_line(error)}"
            ) from error
        # Once each, so that devices on one GPU share its queues and, on CUDA, its context.
        opened = {
            uri: (_open(driver, target, uri), cuda.Context() if self._is_cuda else None)
            for uri in dict.fromkeys(self._uris)
        }
        self.devices = [opened[uri][0] for uri in self._uris]
        self._contexts = [context for uri in self._uris if (context := opened[uri][1])]
        for context in self._contexts if len(opened) > 1 else []:
            context.check_pools()

    def select(self, device: int = 0) -> None:
        """For this thread."""
        if self._contexts:
            self._contexts[device].make_current()

    def imports(self) -> list[Any]:
        """The modules that the artifact's may call, besides IREE's own."""
        return [cuda.context_module(self._contexts)] if len(self._contexts) > 1 else []

    def open_for_graphs(self) -> Any:
        """The first card again. IREE makes graphs of all of a device's command buffers or of none."""
        return _open(cuda.create_driver(with_graphs=True), "cuda", self._uris[0])

    def host_buffer(self, device: int, size: int) -> Any:
        """Which the host maps, and the device copies to and from."""
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        cached = rt.MemoryType.HOST_CACHED if self._is_cuda else 0  # or it is slow to read
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING
        return self.devices[device].allocator.allocate_buffer(int(memory) | int(cached), int(usage), size)

    def try_allocating(self, manifest: Manifest, pages: Sequence[int]) -> None:
        """A dry run. If the load itself ran out of memory, IREE would free buffers in use, and crash."""
        needs = [(each.device, each.byte_size * pages[each.pool]) for each in manifest.paged]
        if len(set(self._uris)) == 1:  # otherwise their shares of the weights are not known
            needs.append((0, manifest.weight_bytes))
        memory, usage, held = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), []
        for device, size in needs:
            self.select(device)
            allocate = self.devices[device].allocator.allocate_buffer
            held += [
                allocate(memory, usage, min(size - at, _TRIAL_BYTES)) for at in range(0, size, _TRIAL_BYTES)
            ]
        held.clear()
