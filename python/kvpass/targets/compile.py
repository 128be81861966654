"""Runs `iree-compile`, in stages with passes of ours between them."""

import gzip
import io
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from kvpass.artifact.manifest import source_of
from kvpass.errors import KVPassError, one_line
from kvpass.ir.devices import device_count, device_name
from kvpass.ir.pass_manager import mlir_context, run_passes
from kvpass.targets.iree_passes.await_writes import AwaitWrites
from kvpass.targets.iree_passes.copy_gathered_slices import CopyGatheredSlices
from kvpass.targets.iree_passes.count_collectives import CountCollectives
from kvpass.targets.iree_passes.elide_staging import ElideStaging
from kvpass.targets.iree_passes.hoist_sizes import HoistSizes
from kvpass.targets.iree_passes.preallocate_scratch import PreallocateScratch
from kvpass.targets.iree_passes.read_in_place import ReadInPlace
from kvpass.targets.iree_passes.replay_batches import INDIRECT_COMMANDS, ReplayBatches
from kvpass.targets.target import Target

_OBJECTS = "--iree-hal-executable-object-search-path"
_UNVERIFIED = "--verify=false"
_OTHER_BACKENDS = ("cuda", "metal_spirv", "rocm", "vmvx", "vulkan_spirv")


def _unused_plugins(target: Target, input_type: str) -> list[str]:
    """IREE's cleanups gather the patterns of every loaded dialect again for each function."""
    inputs = [f"input_{each}" for each in ("stablehlo", "torch", "tosa") if each != input_type]
    return (
        [*inputs, *(f"hal_target_{each}" for each in _OTHER_BACKENDS)] if target.description.is_host else []
    )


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
    module: ir.Operation, flags: list[str], output: Path, meanwhile: Callable[[], None] = _nothing
) -> None:
    """Links the kernels beside `output`. A failure keeps the IR, and gives the command that repeats it."""
    module.write_bytecode(source := io.BytesIO())
    tool = Path(find_tool("iree-compile")).resolve()
    flags = [flag for flag in flags if not flag.startswith(_OBJECTS)]
    # IREE hands its linker's command to a shell unquoted, so no folder's name may get into it.
    done = _run_beside(
        meanwhile,
        [tool, "-", *flags, f"{_OBJECTS}=.", "--iree-llvmcpu-embedded-linker-path=iree-lld"],
        source.getvalue(),
        output.parent,
        os.environ | {"TMPDIR": ".", "PATH": os.pathsep.join([str(tool.parent), *os.get_exec_path()])},
    )
    if done.returncode == 0:
        output.write_bytes(done.stdout)
        return
    if done.returncode == -signal.SIGINT:  # Ctrl-C goes to both processes
        raise KeyboardInterrupt
    errors = [line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line]
    reason = errors[0][:300] if errors else f"status {done.returncode}"
    kept = Path(tempfile.mkdtemp(prefix="kvpass-"))
    (kept / "model.mlirbc").write_bytes(source.getvalue())
    for kernels in output.parent.glob("*.o"):
        shutil.copy(kernels, kept)
    flags = [flag for flag in flags if flag != _UNVERIFIED]
    again = shlex.join(
        map(str, [tool, kept / "model.mlirbc", *flags, f"{_OBJECTS}={kept}", "-o", kept / "output"])
    )
    raise KVPassError(f"iree-compile failed: {reason}\nTo see it all, run: {again}")


def _stop_at(phase: str) -> list[str]:
    return [f"--compile-to={phase}", "--emit-mlir-bytecode"]


def _compile_to(
    phase: str, module: ir.Operation, flags: list[str], output: Path, meanwhile: Callable[[], None] = _nothing
) -> ir.Module:
    """Verifying after each pass would take a quarter of the time. Parsing the result verifies it once."""
    flags = [*flags, *_stop_at(phase)]
    _iree_compile(module, [*flags, _UNVERIFIED], output, meanwhile)
    try:
        return ir.Module.parse(output.read_bytes())
    except ir.MLIRError:
        _iree_compile(module, flags, output)  # fails at the pass that is at fault
        raise


def _schedule(
    module: ir.Operation, target: Target, flags: list[str], output: Path, meanwhile: Callable[[], None]
) -> ir.Module:
    if not target.description.is_host:
        run_passes(module, [CopyGatheredSlices()])
    # With two devices the copies are few, and not worth starting the compiler once more.
    if not target.description.is_host or device_count(module) <= 2:
        return _compile_to("stream", module, flags, output, meanwhile)
    dispatches = _compile_to("flow", module, flags, output)
    run_passes(dispatches.operation, [ReadInPlace()])
    return _compile_to("stream", dispatches.operation, [*flags, "--compile-from=flow"], output, meanwhile)


def _compile_decoder(
    module: ir.Operation,
    target: Target,
    flags: list[str],
    output: Path,
    meanwhile: Callable[[], None] = _nothing,
) -> None:
    scheduled, step = _schedule(module, target, flags, output, meanwhile), target.step_function
    passes = [*target.stream_passes(), CountCollectives(), AwaitWrites(), ElideStaging()]
    run_passes(scheduled.operation, [*passes, HoistSizes(step), PreallocateScratch(step)])
    passes, indirect = target.hal_passes(device_count(module)), []
    if target.description.is_host:
        passes, indirect = [ReplayBatches("embed"), ReplayBatches("forward_embeddings")], [INDIRECT_COMMANDS]
    if not passes:
        _iree_compile(scheduled.operation, [*flags, "--compile-from=stream"], output)
        return
    recording = _compile_to("hal", scheduled.operation, [*flags, *indirect, "--compile-from=stream"], output)
    run_passes(recording.operation, passes)
    _iree_compile(recording.operation, [*flags, "--compile-from=hal"], output)


def _keep_source(module: ir.Operation, target: Target, output: Path) -> None:
    """As text, which can be mended if a later IREE spells an op otherwise; and the kernels that it calls."""
    text = module.get_asm()
    source_of(output).write_bytes(gzip.compress(text.encode(), compresslevel=6, mtime=0))
    kernels = target.kernel_object
    if kernels and f'"{kernels.name}"' in text:
        shutil.copyfile(kernels, output.with_name(kernels.name))


def compile_function(module: ir.Operation, target: Target, output: Path) -> None:
    """For one device, and with the torch function itself as the entry point."""
    _keep_source(module, target, output)
    _iree_compile(module, compile_flags(target, 1, "torch"), output)


def compile_module(module: ir.Operation, target: Target, output: Path, meanwhile: Callable[[], None]) -> None:
    """Calls `meanwhile` while the compiler runs, which mostly keeps only one core busy."""
    _keep_source(module, target, output)
    _compile_decoder(module, target, compile_flags(target, device_count(module)), output, meanwhile)


def copy_module(compiled: Path, output: Path) -> None:
    """With the IR that is kept beside it."""
    shutil.copyfile(compiled, output)
    shutil.copyfile(source_of(compiled), source_of(output))


def compile_again(compiled: Path, target: Target, output: Path, *, is_decoder: bool) -> None:
    """From the IR that was kept beside `compiled`."""
    with mlir_context():
        try:
            owner = ir.Module.parse(gzip.decompress(source_of(compiled).read_bytes()))
        except ir.MLIRError as error:
            raise KVPassError(f"this IREE does not read {source_of(compiled)}: {one_line(error)}") from error
        module = owner.operation
        flags = compile_flags(target, device_count(module), "none" if is_decoder else "torch")
        if is_decoder:
            _compile_decoder(module, target, flags, output)
        else:
            _iree_compile(module, flags, output)
