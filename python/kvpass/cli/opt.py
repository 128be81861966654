"""`kvpass-opt`: runs passes on IR, with its flags spelled as `mlir-opt` spells them."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from iree.compiler import ir

from kvpass.artifact.folder import write_whole
from kvpass.cli.expected_errors import Diagnostic, unmet_expectations
from kvpass.cli.reporting import Parser, run_command, standard_input
from kvpass.errors import KVPassError
from kvpass.ir.diagnostics import RefusalError, source_line
from kvpass.ir.pass_manager import Pass, mlir_context, run_passes
from kvpass.passes.registry import NEUTRAL_PASSES
from kvpass.targets.cpu.lower_exchanges import LowerExchanges
from kvpass.targets.cuda.await_other_cards import AwaitOtherCards
from kvpass.targets.cuda.place_transfers import PlaceTransfers
from kvpass.targets.cuda.record_step import RecordStep
from kvpass.targets.cuda.select_contexts import SelectContexts
from kvpass.targets.iree_passes.await_writes import AwaitWrites
from kvpass.targets.iree_passes.copy_gathered_slices import CopyGatheredSlices
from kvpass.targets.iree_passes.count_collectives import CountCollectives
from kvpass.targets.iree_passes.elide_staging import ElideStaging
from kvpass.targets.iree_passes.hoist_sizes import HoistSizes
from kvpass.targets.iree_passes.preallocate_scratch import PreallocateScratch
from kvpass.targets.iree_passes.read_in_place import ReadInPlace
from kvpass.targets.iree_passes.replay_batches import ReplayBatches
from kvpass.targets.offload_to_kernels import OffloadToKernels
from kvpass.targets.portable_gpu.lower_collectives import LowerCollectives

PASSES: dict[str, Any] = {each.name: each for each in NEUTRAL_PASSES}
PASSES |= {
    each.name: each
    for each in (
        OffloadToKernels,
        LowerExchanges,
        LowerCollectives,
        CountCollectives,
        ReadInPlace,
        AwaitWrites,
        ElideStaging,
        CopyGatheredSlices,
        HoistSizes,
        PreallocateScratch,
        ReplayBatches,
        PlaceTransfers,
        RecordStep,
        SelectContexts,
        AwaitOtherCards,
    )
}

_SPLIT_MARKER = "// -----"
_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}
_BYTECODE_MAGIC = b"ML\xefR"


def _options_of(each: Any) -> dict[str, Any]:
    return {field.name.replace("_", "-"): field for field in fields(each)}


def _parser() -> argparse.ArgumentParser:
    listing = [
        f"  --{name}" + "".join(f" {option}={field.default}" for option, field in _options_of(each).items())
        for name, each in PASSES.items()
    ]
    parser = Parser(
        prog="kvpass-opt",
        description="Run kvpass's passes on torch IR, in the order given.",
        epilog='passes, with their default options (write --shard="devices=2 split=tokens"):\n'
        + "\n".join(listing),
        examples=[
            "kvpass-opt model.torch.mlir --raise-attention --replicate-kv-heads=repeat=3",
            "kvpass-opt model.torch.mlir --raise-attention --mlir-print-ir-after-all -o raised.mlir",
        ],
        allow_abbrev=False,
    )
    parser.add_version_argument()
    parser.add_argument(
        "input", nargs="?", default="-", metavar="FILE", help="text or bytecode (default: stdin)"
    )
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: stdout")
    parser.add_argument(
        "--split-input-file", action="store_true", help=f"treat the parts between {_SPLIT_MARKER} apart"
    )
    parser.add_argument(
        "--verify-diagnostics", action="store_true", help="hold errors against expected-error comments"
    )
    parser.add_argument(
        "--mlir-print-ir-after-all", action="store_true", help="print the IR to stderr after each pass"
    )
    parser.add_argument(
        "--mlir-print-debuginfo", action="store_true", help="keep source locations in the output"
    )
    return parser


def _make_pass(flag: str) -> Pass:
    name, _, settings = flag.removeprefix("--").partition("=")
    known = _options_of(PASSES[name])
    values: dict[str, Any] = {}
    for setting in filter(None, re.split(r" |,(?!\d)", settings)):  # shares=1,2,4 is one setting
        option, _, text = setting.partition("=")
        if option not in known:
            raise KVPassError(f"--{name} has no option {option!r}; it has {', '.join(known) or 'none'}")
        if known[option].type is bool:
            if text not in _TRUTHS:
                raise KVPassError(f"--{name}'s option {option} must be true or false, not {text!r}")
            values[known[option].name] = _TRUTHS[text]
        else:
            is_number = known[option].type is not str and re.fullmatch(r"-?\d{1,18}", text)
            values[known[option].name] = int(text) if is_number else text
    return PASSES[name](**values)


def _read_parts(name: str, split: bool) -> list[str | bytes]:
    try:
        data = standard_input().buffer.read() if name == "-" else Path(name).read_bytes()
        if data.startswith(_BYTECODE_MAGIC):
            return [data]
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise KVPassError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise KVPassError(f"{name} is neither MLIR bytecode nor text in UTF-8; save it as UTF-8") from error
    parts: list[str | bytes] = []
    lines_before = 0
    for part in re.split(f"(?m)^{_SPLIT_MARKER}$", text) if split else [text]:
        parts.append("\n" * lines_before + part)  # so that errors give the whole file's line numbers
        lines_before += part.count("\n")
    return parts


def _process(part: str | bytes, passes: list[Pass], arguments: argparse.Namespace) -> str | Diagnostic:
    with mlir_context():
        try:
            module = ir.Module.parse(part)
            run_passes(module.operation, passes, print_after_all=arguments.mlir_print_ir_after_all)
        except RefusalError as error:
            return Diagnostic(error.source, error.reason)
        except ir.MLIRError as error:
            first = next(iter(error.error_diagnostics), None)
            return Diagnostic(
                first and source_line(first.location), first.message if first else error.message
            )
        return str(module.operation.get_asm(enable_debug_info=arguments.mlir_print_debuginfo))


def _run(arguments: argparse.Namespace, pass_flags: list[str]) -> int:
    passes = list(map(_make_pass, pass_flags))
    outputs, problems = [], []
    for part in _read_parts(arguments.input, arguments.split_input_file):
        result = _process(part, passes, arguments)
        errors = [result] if isinstance(result, Diagnostic) else []
        outputs.append(result if isinstance(result, str) else "")
        problems += unmet_expectations(str(part), errors) if arguments.verify_diagnostics else errors
    for problem in problems:
        print(problem.describe("<stdin>" if arguments.input == "-" else arguments.input), file=sys.stderr)
    if problems:
        return 1 if arguments.verify_diagnostics else 2
    text = f"\n{_SPLIT_MARKER}\n".join(outputs)
    if arguments.output == "-":
        sys.stdout.write(text)
    else:
        write_whole(Path(arguments.output), text)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if argv is None else argv)
    pass_flags = [each for each in given if each.startswith("--") and each[2:].partition("=")[0] in PASSES]
    arguments = _parser().parse_args([each for each in given if each not in pass_flags])
    return run_command("kvpass-opt", lambda: _run(arguments, pass_flags), given)
