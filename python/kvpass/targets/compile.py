"""Runs `iree-compile`, in two halves with one pass of ours between them."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from kvpass.errors import KVPassError
from kvpass.ir.devices import device_count, device_name
from kvpass.ir.pass_manager import run_passes
from kvpass.targets.choice import Hardware
from kvpass.targets.scratch import PreallocateScratch


def compile_flags(hardware: Hardware, devices: int, input_type: str = "none") -> list[str]:
    kind = "local" if hardware.target == "cpu" else hardware.target
    return [
        *(f"--iree-hal-target-device={device_name(device)}={kind}[{device}]" for device in range(devices)),
        *hardware.flags,
        f"--iree-input-type={input_type}",
        # Hoisting would widen 16-bit weights at load, and keep the f32 copy.
        "--iree-opt-const-expr-hoisting=false",
        "--iree-opt-const-eval=false",
        # Placement spreads one operation per iteration, and the default gives up after a few layers.
        "--iree-stream-affinity-solver-max-iterations=1000000",
        "--iree-vm-bytecode-module-strip-source-map",
    ]


def _iree_compile(module: ir.Operation, flags: list[str], output: Path) -> None:
    """On failure the IR is kept, and the error gives the command that fails again."""
    folder = Path(tempfile.mkdtemp(prefix="kvpass-"))
    source, keep = folder / "model.mlirbc", False
    try:
        with source.open("wb") as file:
            module.write_bytecode(file)
        command = [str(Path(find_tool("iree-compile")).resolve()), str(source), *flags]
        done = subprocess.run([*command, "-o", str(output)], capture_output=True, text=True, errors="replace")
        if keep := done.returncode != 0:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            reason = errors[0][:300] if errors else f"status {done.returncode}"
            again = shlex.join([*command, "-o", str(folder / "output")])
            raise KVPassError(f"iree-compile failed: {reason}\nTo see it all, run: {again}")
    finally:
        if not keep:
            shutil.rmtree(folder)


def compile_function(module: ir.Operation, hardware: Hardware, output: Path) -> None:
    """For one device, and with the torch function itself as the entry point."""
    _iree_compile(module, compile_flags(hardware, 1, "torch"), output)


def compile_module(module: ir.Operation, hardware: Hardware, output: Path) -> None:
    flags = compile_flags(hardware, device_count(module))
    _iree_compile(module, [*flags, "--compile-to=stream", "--emit-mlir-bytecode"], output)
    scheduled = ir.Module.parse(output.read_bytes())
    run_passes(
        scheduled.operation, [PreallocateScratch("forward_one" if hardware.target == "cpu" else "step")]
    )
    _iree_compile(scheduled.operation, [*flags, "--compile-from=stream"], output)
