"""Runs `iree-compile`, in several runs with passes of ours between them."""

import gzip
import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE
from typing import Any

from iree.compiler import ir

from kvpass.artifact.manifest import source_of
from kvpass.errors import KVPassError
from kvpass.ir.devices import device_count, device_name
from kvpass.ir.pass_manager import run_passes
from kvpass.ir.pass_options import flag_of
from kvpass.targets.iree_passes.await_writes import AwaitWrites
from kvpass.targets.iree_passes.count_collectives import CountCollectives
from kvpass.targets.iree_passes.elide_input_packing import ElideInputPacking
from kvpass.targets.iree_passes.hoist_sizes import HoistSizes
from kvpass.targets.iree_passes.preallocate_scratch import PreallocateScratch
from kvpass.targets.iree_tool import iree_compile, reason_of
from kvpass.targets.target import Target

_OBJECTS = "--iree-hal-executable-object-search-path"
_UNVERIFIED = "--verify=false"
_PHASES = (None, "flow", "stream", "hal")


def _unused_plugins(target: Target, input_type: str) -> list[str]:
    """IREE's cleanups gather the patterns of every loaded dialect again for each function."""
    inputs = [f"input_{each}" for each in ("stablehlo", "torch", "tosa") if each != input_type]
    backends = [f"hal_target_{each}" for each in target.unused_backends]
    return [*inputs, *backends] if backends else []


def compile_flags(target: Target, devices: int, input_type: str = "none") -> list[str]:
    return [
        *(
            f"--iree-hal-target-device={device_name(device)}={target.hal_device}[{device}]"
            for device in range(devices)
        ),
        *target.flags,
        *(f"--iree-plugin=-{each}" for each in _unused_plugins(target, input_type)),
        f"--iree-input-type={input_type}",
        # Hoisting would widen 16-bit weights at load, and keep the f32 copy.
        "--iree-opt-const-expr-hoisting=false",
        "--iree-opt-const-eval=false",
        # Placement spreads one operation per iteration, and the default gives up after a few layers.
        "--iree-stream-affinity-solver-max-iterations=1000000",
        "--iree-vm-bytecode-module-strip-source-map",
    ]


def _nothing() -> None:
    pass


def _run_beside(
    meanwhile: Callable[[], None], command: list[Path | str], source: bytes, folder: Path, env: dict[str, str]
) -> subprocess.CompletedProcess[bytes]:
    with (
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=folder, env=env) as process,
        ThreadPoolExecutor(1) as pipes,
    ):
        try:
            outputs = pipes.submit(process.communicate, source)
            meanwhile()
            stdout, stderr = outputs.result()
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _iree_compile(
    module: ir.Operation,
    flags: list[str],
    output: Path,
    target: Target,
    meanwhile: Callable[[], None] = _nothing,
) -> None:
    """Links the kernels beside `output`. A failure keeps the IR, and gives the command that repeats it."""
    module.write_bytecode(source := io.BytesIO())
    tool, further = iree_compile(), [each.argument for each in target.user_flags]
    # IREE hands its linker's command to a shell unquoted, so no folder's name may get into it.
    own = [f"{_OBJECTS}=.", "--iree-llvmcpu-embedded-linker-path=iree-lld"]
    own += ["-o", output.name] * bool(further)  # a user's flags may print
    done = _run_beside(
        meanwhile,
        [tool, "-", *flags, *own, *further],
        source.getvalue(),
        output.parent,
        os.environ | {"TMPDIR": ".", "PATH": os.pathsep.join([str(tool.parent), *os.get_exec_path()])},
    )
    if done.returncode == 0 and not further:
        output.write_bytes(done.stdout)
    elif done.returncode == 0:
        print((done.stdout + done.stderr).decode(errors="replace"), end="", file=sys.stderr)
    elif done.returncode == -signal.SIGINT:  # Ctrl-C goes to both processes
        raise KeyboardInterrupt
    else:
        kept = Path(tempfile.mkdtemp(prefix="kvpass-"))
        (kept / "model.mlirbc").write_bytes(source.getvalue())
        for kernels in output.parent.glob("*.o"):
            shutil.copy(kernels, kept)
        flags = [*(flag for flag in flags if flag != _UNVERIFIED), f"{_OBJECTS}={kept}", *further]
        again = shlex.join(map(str, [tool, kept / "model.mlirbc", *flags, "-o", kept / "output"]))
        reason = reason_of(done.stderr.decode(errors="replace"), done.returncode)
        raise KVPassError(f"iree-compile failed: {reason}\nTo see it all, run: {again}")


@dataclass(frozen=True)
class _CompilerRun:
    """Passes of ours, and then one run of the compiler."""

    passes: list[Any]
    flags: list[str]
    stop: str | None  # the phase after which it stops; None to make the module


def _compiler_runs(target: Target, devices: int, is_decoder: bool) -> list[_CompilerRun]:
    # By the phase after which they run.
    passes = {phase: target.passes_after(phase, devices) if is_decoder else [] for phase in _PHASES}
    if is_decoder:
        step = target.step_function
        passes["stream"] += [CountCollectives(), AwaitWrites(), ElideInputPacking()]
        passes["stream"] += [HoistSizes(step), PreallocateScratch(step), *target.passes_after_preallocation()]
    stops = [phase for phase in _PHASES if phase and passes[phase]]
    flags = compile_flags(target, devices, "none" if is_decoder else "torch")
    return [
        _CompilerRun(
            passes[start],
            [
                *(flag for flag in flags if not flag.startswith(_OBJECTS)),
                *target.flags_until(stop),
                *[f"--compile-from={start}"] * bool(start),
                *[f"--compile-to={stop}", "--emit-mlir-bytecode"] * bool(stop),
            ],
            stop,
        )
        for start, stop in pairwise([None, *stops, None])
    ]


def _compile_to(
    module: ir.Operation, flags: list[str], output: Path, target: Target, meanwhile: Callable[[], None]
) -> ir.Module:
    """Verifying after each pass would take a quarter of the time. Parsing the result verifies it once."""
    _iree_compile(module, [*flags, _UNVERIFIED], output, target, meanwhile)
    try:
        return ir.Module.parse(output.read_bytes())
    except ir.MLIRError:
        _iree_compile(module, flags, output, target)  # fails at the pass that is at fault
        raise


def _compile(
    module: ir.Operation,
    target: Target,
    output: Path,
    is_decoder: bool,
    meanwhile: Callable[[], None] = _nothing,
) -> None:
    for run in _compiler_runs(target, device_count(module), is_decoder):
        run_passes(module, run.passes)
        if run.stop is None:
            _iree_compile(module, run.flags, output, target)
        else:
            beside = meanwhile if run.stop == "stream" else _nothing
            owner = _compile_to(module, run.flags, output, target, beside)
            module = owner.operation


def compile_commands(target: Target, devices: int, *, is_decoder: bool) -> list[list[str]]:
    """A pipe of them, run in an artifact's folder, makes a module from the IR that is kept of it."""
    commands = []
    for run in _compiler_runs(target, devices, is_decoder):
        if run.passes:
            commands.append(["kvpass-opt", "--mlir-print-debuginfo", *map(flag_of, run.passes)])
        further = [each.recorded for each in target.user_flags]
        commands.append(["iree-compile", "-", *run.flags, f"{_OBJECTS}=.", *further])
    return commands


def keep_source(text: bytes, compiled: Path) -> None:
    source_of(compiled).write_bytes(gzip.compress(text, compresslevel=6, mtime=0))


def _keep_inputs(module: ir.Operation, target: Target, output: Path) -> None:
    """As text, which can be mended if a later IREE spells an op otherwise; and the kernels that it calls."""
    text = module.get_asm()
    keep_source(text.encode(), output)
    kernels = target.kernel_object
    if kernels and f'"{kernels.name}"' in text:
        shutil.copyfile(kernels, output.with_name(kernels.name))


def compile_function(module: ir.Operation, target: Target, output: Path) -> None:
    """For one device, and with the torch function itself as the entry point."""
    _keep_inputs(module, target, output)
    _compile(module, target, output, is_decoder=False)


def compile_module(module: ir.Operation, target: Target, output: Path, meanwhile: Callable[[], None]) -> None:
    """Calls `meanwhile` while the compiler runs, which mostly keeps only one core busy."""
    _keep_inputs(module, target, output)
    _compile(module, target, output, True, meanwhile)


def copy_module(compiled: Path, output: Path) -> None:
    """With the IR that is kept beside it."""
    shutil.copyfile(compiled, output)
    shutil.copyfile(source_of(compiled), source_of(output))


def compile_again(module: ir.Operation, target: Target, output: Path, *, is_decoder: bool) -> None:
    """IR that an artifact kept, with the kernels that are beside `output`."""
    _compile(module, target, output, is_decoder)
