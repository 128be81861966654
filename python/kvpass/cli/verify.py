"""Compare an artifact with transformers: its logits, its greedy answer and its prompts' token ids."""

import argparse
from pathlib import Path

from kvpass.artifact.manifest import read_manifest
from kvpass.bench.comparison import Verdict
from kvpass.cli.export import add_trust_argument
from kvpass.cli.model_source import add_adapter_argument
from kvpass.cli.running import add_hardware_arguments, add_size_arguments, hardware_keywords
from kvpass.runtime.device.launcher import follow_unless_first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", type=Path)
    parser.add_argument("--model", help="the checkpoint, if it has moved since the export")
    parser.add_argument(
        "--tokens", type=int, metavar="N", help="how many to compare (default: past a chunk and a window)"
    )
    parser.add_argument(
        "--save-reference",
        action="store_true",
        help="only store transformers' logits in DIR, for kvpass bench",
    )
    add_hardware_arguments(parser)
    add_size_arguments(parser)
    add_adapter_argument(parser)
    add_trust_argument(parser)


def print_verdict(verdict: Verdict) -> None:
    print(f"{'':16}{'largest logit error':>21}{'mean KL':>10}{'token agreement':>17}")
    for phase, result in verdict.phases.items():
        agreement = f"{result.agreeing_tokens}/{result.tokens}"
        print(f"{phase:16}{result.largest_error:21.2e}{result.mean_kl:10.1e}{agreement:>17}")
    for name, check in verdict.checks.items():
        print(f"{name}: {check.finding}")
    outcome = f"MISMATCH in the {' and the '.join(verdict.faults)}" if verdict.faults else "match"
    print(f"{outcome} (bound: {verdict.bound})")
    if loss := verdict.loss:
        print(
            f"loss against the original weights: mean KL {loss.mean_kl:.2e}, "
            f"token agreement {loss.agreeing_tokens}/{loss.tokens}"
        )
    if verdict.advice:
        print(verdict.advice)


def run(arguments: argparse.Namespace) -> int:
    follow_unless_first(arguments.artifact)
    read_manifest(arguments.artifact)  # refuses a wrong folder before torch is imported
    from kvpass.exporter.verify import Verifier

    verifier = Verifier(
        arguments.artifact,
        arguments.model,
        arguments.adapter,
        arguments.tokens,
        bool(arguments.trust_remote_code),
        arguments.context,
    )
    if arguments.save_reference:
        print(verifier.save_reference())
        return 0
    verdict = verifier.verify(**hardware_keywords(arguments))
    print_verdict(verdict)
    return 1 if verdict.faults else 0
