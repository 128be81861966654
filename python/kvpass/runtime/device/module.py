"""A compiled module with its weights, and the IREE context that runs it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvpass.artifact.integrity import export_command, way_to_a_module
from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import PARAMETER_SCOPE, SIZES_PARAMETER
from kvpass.runtime.device.failures import Failures
from kvpass.runtime.device.gpus import Gpus
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.device.workers import call_as_batch_task

RECORD_STEP = "record_step"  # in a module whose decode step is a CUDA graph


def variant_list(values: Sequence[Any]) -> Any:
    variants = rt.VmVariantList(len(values))
    for value in values:
        (variants.push_int if isinstance(value, int) else variants.push_ref)(value)
    return variants


class ModuleFiles(NamedTuple):
    name: str
    code: bytes
    weights: Any  # IREE's index, which has mapped their file


def open_files(
    failures: Failures, module_file: str, weights_file: str, sizes: Sizes | None = None
) -> ModuleFiles:
    folder, weights = failures.folder, rt.ParameterIndex()
    if sizes:  # first, as IREE takes the first entry of a name, and the file has the default sizes
        weights.add_buffer(SIZES_PARAMETER, np.array([sizes.slots, sizes.context, *sizes.pages], np.int64))
    try:
        weights.load(str(folder / weights_file))
    except (RuntimeError, ValueError, IndexError, OSError) as error:
        way_out = f"; export the model again: {export_command(folder, failures.manifest)}"
        raise failures.refusal(f"IREE cannot load {folder / weights_file}", error, way_out) from error
    return ModuleFiles(module_file, (folder / module_file).read_bytes(), weights)


class Module:
    def __init__(self, files: ModuleFiles, devices: list[Any], gpus: Gpus | None, failures: Failures) -> None:
        instance = rt.VmInstance()
        try:
            module = rt.VmModule.copy_buffer(instance, files.code)
            provider = files.weights.create_provider(PARAMETER_SCOPE)
            parameters = rt.create_io_parameters_module(instance, provider)
            imports = gpus.imports() if gpus else []
            if gpus and RECORD_STEP in module.function_names:
                devices = [*devices, gpus.open_for_graphs()]
            hal = rt.create_hal_module(instance, devices=devices)
            context = rt.VmContext(instance, [parameters, hal, *imports, module])
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            folder, manifest = failures.folder, failures.manifest
            built_by = manifest.tool_versions.get("iree-base-compiler")
            raise failures.refusal(
                f"IREE cannot load {folder / files.name}, which IREE {built_by} compiled",
                error,
                f"\nTo get one for this release, {way_to_a_module(folder, manifest)}",
            ) from error
        # In the order in which they must be freed.
        self.functions = {name: module.lookup_function(name) for name in module.function_names}
        self._context, self._module, self._failures = context, module, failures

    def call(self, name: str, *values: Any) -> Any:
        return self.invoke(name, variant_list(values))

    def invoke(self, name: str, arguments: Any) -> Any:
        results = rt.VmVariantList(1)
        try:
            call_as_batch_task(self._context.invoke, self.functions[name], arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._failures.refusal("the module failed", error) from error
        return results
