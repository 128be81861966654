"""Check an artifact against its stored reference, and time it. Needs neither torch nor the compiler."""

import argparse
import logging
import statistics
from dataclasses import replace
from pathlib import Path

import kvpass
from kvpass.artifact.host import default_threads
from kvpass.artifact.manifest import Manifest
from kvpass.artifact.reference import read_reference
from kvpass.bench.comparison import check_greedy_tokens, compare_phases, judge
from kvpass.bench.machine import Machine, has_probes
from kvpass.bench.profile import shares_by_kernel
from kvpass.bench.timing import Timing, time_decoding, time_prefills
from kvpass.cli.running import add_hardware_arguments, add_size_arguments, hardware_keywords
from kvpass.cli.verify import print_verdict
from kvpass.runtime.arguments import whole_number

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", type=Path)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="the median is given (default: 5)")
    parser.add_argument(
        "--prefill", type=int, nargs="+", default=[512, 2048], metavar="N", help="lengths (default: 512 2048)"
    )
    parser.add_argument(
        "--depth", type=int, nargs="+", default=[64, 2048], metavar="N", help="of decoding (default: 64 2048)"
    )
    add_hardware_arguments(parser)
    add_size_arguments(parser)


def _print_timing(name: str, timing: Timing, unit: str, limit: float) -> None:
    rate = statistics.median(timing.rates)
    line = f"{name}: {rate:.1f} tokens/s ({min(timing.rates):.1f} to {max(timing.rates):.1f})"
    line += f", {rate * timing.work / 1e9:.3g} {unit}"
    if limit:
        line += f", {rate * timing.work / limit:.0%} of this host's {limit / 1e9:.3g}"
    print(line, flush=True)


def _print_breakdown(folder: Path, manifest: Manifest, length: int, depth: int, threads: int) -> None:
    length = min(length, manifest.interface.context, manifest.fixed_chunk_tokens)
    depth = min(depth, manifest.interface.context - 1)  # the profiler loads the export's sizes
    prefill, decode = (
        shares_by_kernel(folder, manifest, each, threads) for each in (range(length), range(depth, depth + 1))
    )
    print(f"\n{'kernel':28}{f'prefill of {length}':>16}{f'decode at {depth}':>16}")
    for name in prefill | decode:
        print(f"{name:28}{prefill.get(name, 0):16.1%}{decode.get(name, 0):16.1%}")


def run(arguments: argparse.Namespace) -> int:
    rounds = whole_number(arguments.rounds, "--rounds", 1)
    lengths = [whole_number(each, "--prefill", 1) for each in arguments.prefill]
    depths = [whole_number(each, "--depth", 1) for each in arguments.depth]
    with kvpass.load(arguments.artifact, **hardware_keywords(arguments)) as model:
        if reference := read_reference(model.folder, model.manifest):
            phases = compare_phases(model, reference.ids, reference.logits)
            checks = {"greedy tokens": check_greedy_tokens(model, reference.ids)}
            verdict = replace(judge(phases, model.manifest, reference.logit_bound), checks=checks)
            print_verdict(verdict)
            if verdict.faults:
                return 1
        else:
            log.warning(
                "the logits are not checked; kvpass verify --save-reference stores what to check them against"
            )
        # This host's limits and IREE's profiler say nothing of several ranks.
        is_cpu, arch = (
            model.manifest.target.is_host and not model.manifest.is_distributed,
            model.manifest.target.kernels or model.manifest.target.arch,
        )
        machine = Machine(arch, arguments.threads) if is_cpu and has_probes(arch) else None
        product = str(model.manifest.options.get("activations", "f32"))
        for timing in time_prefills(model, lengths, rounds):
            peak = machine.peak_arithmetic(product) if machine else 0
            _print_timing(f"prefill of {timing.tokens} tokens", timing, "GFLOP/s", peak)
        for timing in time_decoding(model, depths, rounds):
            _print_timing(
                f"decode at depth {timing.tokens}", timing, "GB/s", machine.bandwidth() if machine else 0
            )
        folder, manifest = model.folder, model.manifest
    if is_cpu:
        _print_breakdown(folder, manifest, lengths[0], timing.tokens, arguments.threads or default_threads())
    return 0
