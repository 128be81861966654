"""`kvpass-opt`: runs passes on IR, with its flags spelled as `mlir-opt` spells them."""

import argparse
import difflib
import gzip
import logging
import re
import sys
import textwrap
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from kvpass.artifact.folder import write_whole
from kvpass.cli.compiler_flags import add_plugin_arguments
from kvpass.cli.expected_errors import Diagnostic, unmet_expectations
from kvpass.cli.reporting import Parser, run_command, standard_input
from kvpass.errors import KVPassError
from kvpass.exporter.added_passes import passes_by_point
from kvpass.ir.diagnostics import RefusalError, source_line
from kvpass.ir.lazy_torch import import_seconds
from kvpass.ir.pass_manager import Pass, flattened, mlir_context, run_passes
from kvpass.ir.pass_options import describe_options, summary_of
from kvpass.ir.pass_plugins import PassCatalogue, PluginFile
from kvpass.passes.pipeline import ExportPipeline
from kvpass.passes.registry import NEUTRAL_PASSES
from kvpass.targets.cpu.lower_exchanges import LowerExchanges
from kvpass.targets.cuda.await_other_cards import AwaitOtherCards
from kvpass.targets.cuda.place_transfers import PlaceTransfers
from kvpass.targets.cuda.record_step import RecordStep
from kvpass.targets.cuda.select_contexts import SelectContexts
from kvpass.targets.iree_passes.await_writes import AwaitWrites
from kvpass.targets.iree_passes.copy_gathered_slices import CopyGatheredSlices
from kvpass.targets.iree_passes.count_collectives import CountCollectives
from kvpass.targets.iree_passes.elide_input_packing import ElideInputPacking
from kvpass.targets.iree_passes.hoist_sizes import HoistSizes
from kvpass.targets.iree_passes.preallocate_scratch import PreallocateScratch
from kvpass.targets.iree_passes.read_in_place import ReadInPlace
from kvpass.targets.iree_passes.replay_batches import ReplayBatches
from kvpass.targets.iree_passes.replay_steps import ReplaySteps
from kvpass.targets.offload_to_kernels import OffloadToKernels
from kvpass.targets.portable_gpu.lower_collectives import LowerCollectives

PASSES: list[Any] = [
    *NEUTRAL_PASSES,
    OffloadToKernels,
    LowerExchanges,
    LowerCollectives,
    CountCollectives,
    ReadInPlace,
    AwaitWrites,
    ElideInputPacking,
    CopyGatheredSlices,
    HoistSizes,
    PreallocateScratch,
    ReplayBatches,
    ReplaySteps,
    PlaceTransfers,
    RecordStep,
    SelectContexts,
    AwaitOtherCards,
]

_SPLIT_MARKER = "// -----"
_BYTECODE_MAGIC = b"ML\xefR"
_GZIP_MAGIC = b"\x1f\x8b"


def _listing(catalogue: PassCatalogue) -> str:
    lines = []
    for name, kind in catalogue.kinds.items():
        lines += [
            f"  --{name}",
            *textwrap.wrap(summary_of(kind), 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
        lines += [f"        {each}" for each in describe_options(kind)]
    return "\n".join(lines)


def _parser(catalogue: PassCatalogue) -> argparse.ArgumentParser:
    parser = Parser(
        prog="kvpass-opt",
        description="Run kvpass's passes on torch IR, in the order given.",
        epilog='passes, with their options (write --shard="devices=2 split=tokens"):\n' + _listing(catalogue),
        examples=[
            "kvpass-opt model.torch.mlir --export-pipeline=context=2048 --lower-attention -o cached.mlir",
            "kvpass-opt model.torch.mlir --raise-attention --mlir-print-ir-after-all -o raised.mlir",
            "kvpass-opt raised.mlir --load-pass-plugin my_pass.py --my-pass --mlir-timing",
        ],
        allow_abbrev=False,
    )
    parser.add_version_argument()
    parser.add_argument(
        "input",
        nargs="?",
        default="-",
        metavar="FILE",
        help="text or bytecode, maybe gzipped (default: stdin)",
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
    parser.add_argument("--mlir-timing", action="store_true", help="print each pass's time to stderr")
    parser.add_argument("--list-passes", action="store_true", help="list the passes and their options")
    add_plugin_arguments(parser)
    return parser


def _catalogue(words: Sequence[str]) -> PassCatalogue:
    """Plugins are loaded before the other flags are read, as their passes are among those."""
    parser = Parser(prog="kvpass-opt", add_help=False, allow_abbrev=False)
    add_plugin_arguments(parser)
    paths = parser.parse_known_args(words)[0].load_pass_plugin or []
    return PassCatalogue(PASSES, list(map(PluginFile.read, paths)))


def _unrecognised(word: str, catalogue: PassCatalogue) -> str:
    name = word.lstrip("-").partition("=")[0]
    if not word.startswith("-") and "=" in word:
        return f'{word} stands alone; write a pass\'s options as --PASS="OPTION=VALUE ..."'
    nearest = difflib.get_close_matches(name[:60], catalogue.kinds, 1, 0.8) if word.startswith("-") else []
    return f"unrecognized argument {word}" + "".join(f" (did you mean --{each}?)" for each in nearest)


def _make_passes(catalogue: PassCatalogue, flags: list[str], requests: list[str]) -> list[Pass]:
    passes = [each for flag in flags for each in catalogue.make(flag.removeprefix("--"))]
    if requests and not any(isinstance(each, ExportPipeline) for each in passes):
        raise KVPassError("--add-pass adds to --export-pipeline; without that, give the pass as a flag")
    added = passes_by_point(requests, catalogue)
    return flattened(
        [replace(each, added=added) if isinstance(each, ExportPipeline) else each for each in passes]
    )


def _timing_report(timings: list[tuple[str, float]], importing: float, total: float) -> str:
    if importing:
        timings = [*timings, ("(importing torch)", importing)]
    rest = ("(parsing, verifying and printing)", total - sum(seconds for _, seconds in timings))
    rows = [*timings, rest, ("total", total)]
    return "\n".join(f"{seconds:9.4f} s {seconds / total:7.1%}  {name}" for name, seconds in rows)


def _read_parts(name: str, split: bool) -> list[str | bytes]:
    try:
        data = standard_input().buffer.read() if name == "-" else Path(name).read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
        if data.startswith(_BYTECODE_MAGIC):
            return [data]
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, EOFError, zlib.error) as error:
        raise KVPassError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    except UnicodeDecodeError as error:
        raise KVPassError(f"{name} is neither MLIR bytecode nor text in UTF-8; save it as UTF-8") from error
    parts: list[str | bytes] = []
    lines_before = 0
    for part in re.split(f"(?m)^{_SPLIT_MARKER}$", text) if split else [text]:
        parts.append("\n" * lines_before + part)  # so that errors give the whole file's line numbers
        lines_before += part.count("\n")
    return parts


def _process(
    part: str | bytes, passes: list[Pass], arguments: argparse.Namespace, timings: list[tuple[str, float]]
) -> str | Diagnostic:
    with mlir_context():
        try:
            module = ir.Module.parse(part)
            run_passes(
                module.operation, passes, print_after_all=arguments.mlir_print_ir_after_all, timings=timings
            )
        except RefusalError as error:
            return Diagnostic(error.source, error.reason)
        except ir.MLIRError as error:
            first = next(iter(error.error_diagnostics), None)
            return Diagnostic(
                first and source_line(first.location), first.message if first else error.message
            )
        return str(module.operation.get_asm(enable_debug_info=arguments.mlir_print_debuginfo))


def _run(arguments: argparse.Namespace, passes: list[Pass]) -> int:
    parts = _read_parts(arguments.input, arguments.split_input_file)
    outputs, problems, timings, start = [], [], list[tuple[str, float]](), time.perf_counter()
    imported_before = import_seconds()
    for part in parts:
        result = _process(part, passes, arguments, timings)
        errors = [result] if isinstance(result, Diagnostic) else []
        outputs.append(result if isinstance(result, str) else "")
        problems += unmet_expectations(str(part), errors) if arguments.verify_diagnostics else errors
    for problem in problems:
        print(problem.describe("<stdin>" if arguments.input == "-" else arguments.input), file=sys.stderr)
    if arguments.mlir_timing and not problems:
        importing = import_seconds() - imported_before
        print(_timing_report(timings, importing, time.perf_counter() - start), file=sys.stderr)
    if problems:
        return 1 if arguments.verify_diagnostics else 2
    text = f"\n{_SPLIT_MARKER}\n".join(outputs)
    if arguments.output == "-":
        sys.stdout.write(text)
    else:
        write_whole(Path(arguments.output), text)
    return 0


def _main(words: list[str]) -> int:
    logging.getLogger("kvpass").setLevel(logging.DEBUG)  # what each pass matched
    catalogue = _catalogue(words)
    flags = [
        each for each in words if each.startswith("--") and each[2:].partition("=")[0] in catalogue.kinds
    ]
    parser = _parser(catalogue)
    arguments, unknown = parser.parse_known_args([each for each in words if each not in flags])
    if unknown:
        parser.error(_unrecognised(unknown[0], catalogue))
    if arguments.list_passes:
        print(_listing(catalogue))
        return 0
    return _run(arguments, _make_passes(catalogue, flags, arguments.add_pass or []))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return run_command("kvpass-opt", lambda: _main(words), words)
