"""Check an artifact against its stored reference, and time it. Needs only IREE's runtime and NumPy."""

import argparse
import logging
from pathlib import Path

import kvpass
from kvpass.artifact.reference import read_reference
from kvpass.cli.running import add_hardware_arguments, hardware_keywords
from kvpass.cli.verify import print_verdict
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.comparison import compare_phases, judge
from kvpass.runtime.timing import time_model

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", type=Path)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="the median is given (default: 5)")
    add_hardware_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    rounds = whole_number(arguments.rounds, "--rounds", 1)
    with kvpass.load(arguments.artifact, **hardware_keywords(arguments)) as model:
        if reference := read_reference(model._folder, model._manifest):
            phases = compare_phases(model, reference.ids, reference.logits)
            verdict = judge(phases, model._manifest, reference.logit_bound)
            print_verdict(verdict)
            if not verdict.matches:
                return 1
        else:
            log.warning(
                "the logits are not checked; kvpass verify --save-reference stores what to check them against"
            )
        timing = time_model(model, rounds)
    print(f"prefill of {timing.prompt_tokens} tokens: {timing.prefill_rate:.1f} tokens/s")
    bandwidth = timing.decode_rate * timing.step_bytes / 1e9
    print(f"decode after those: {timing.decode_rate:.1f} tokens/s, {bandwidth:.3g} GB/s")
    return 0
