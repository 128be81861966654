"""Times systems in alternating rounds of one run, and reports each as a ratio to a baseline."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import processes
import throughput
from against_limits import against_limits
from against_peers import against_peers
from conversions import peers_python
from peers import PEERS
from results import WEIGHTS, Results, read, row_name, write
from rounds import DECODED_TOKENS
from scale import at_scale, export_scaling
from scheduling import scheduling
from serving import serving
from systems import HERE, LARGE, MEDIUM, SMALL, WORK, SystemFailedError
from tables import markdown
from untrained import WIDE_MODELS

from kvpass.errors import KVPassError
from ranks import on_two_ranks

# Each with its default model.
SUITES: dict[str, tuple[Callable[[argparse.Namespace], Results], str]] = {
    "peers": (against_peers, SMALL),
    "limits": (against_limits, "qwen3.5-9b-widths"),
    "loss": (throughput.quantisation_loss, SMALL),
    "int8-cache": (throughput.with_an_int8_cache, SMALL),
    "context": (throughput.against_context, SMALL),
    "devices": (throughput.against_one_device, MEDIUM),
    "ranks": (on_two_ranks, "llama-3-8b-widths"),
    "check": (throughput.checking_drafts, LARGE),
    "draft": (throughput.with_a_draft, LARGE),
    "useless-draft": (throughput.with_a_useless_draft, MEDIUM),
    "lookup": (throughput.with_prompt_lookup, LARGE),
    "sequences": (throughput.several_sequences, MEDIUM),
    "scheduler": (scheduling, SMALL),
    "serving": (serving, MEDIUM),
    "release": (throughput.against_a_release, SMALL),
    "release-batch": (throughput.batch_against_a_release, SMALL),
    "export": (processes.exporting, SMALL),
    "export-scale": (export_scaling, "llama-3-8b-widths"),
    "quantise": (processes.quantising, "llama-3-8b-widths"),
    "first-token": (processes.first_token, SMALL),
    "memory": (processes.memory, LARGE),
    "scale": (at_scale, "llama-3-8b-widths"),
}
PREPARED_SUITES = ("peers", "limits", "serving", "ranks", "release", "release-batch", "first-token")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: peers)")
    parser.add_argument(
        "--model",
        help=f"a hub id, a folder, or with random weights {' or '.join(WIDE_MODELS)} "
        "(default: each suite has its own)",
    )
    parser.add_argument(
        "--weights",
        choices=WEIGHTS,
        default="bf16",
        help="for peers, serving, loss, the release suites, export, quantise, first-token and memory "
        "(default: bf16, the checkpoint's)",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--release",
        type=Path,
        metavar="VENV",
        help="another kvpass, for the release suites; export, quantise, first-token and memory use it too",
    )
    parser.add_argument(
        "--prepare",
        action="store_true",
        help=f"convert and export the model, and time nothing; for {', '.join(PREPARED_SUITES)}",
    )

    peers = parser.add_argument_group("the peers suite")
    peers.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=["llama.cpp", "openvino"],
        help="(default: the first two)",
    )
    peers.add_argument(
        "--llama-bench",
        nargs="+",
        action="append",
        default=[],
        metavar=("[NAME=]PATH", "FLAGS"),
        help="a further peer, and each setting to try in quotes (default: '-fa 0' '-fa 1'); may be repeated",
    )
    peers.add_argument("--steps", type=int, default=DECODED_TOKENS, help="decode steps in a round")
    peers.add_argument(
        "--same-peers", action="store_true", help="skip the trial, and take its winners from the JSON file"
    )

    parser.add_argument_group("the serving suite", "It takes OpenVINO from --peers.").add_argument(
        "--llama-server",
        nargs="+",
        metavar=("PATH", "FLAGS"),
        help="llama.cpp's server, built for this host, and each setting to try in quotes",
    )

    results = parser.add_argument_group("results", "With --chart or --tables and no suite, nothing is timed.")
    results.add_argument("--json", type=Path, metavar="FILE", help="adds every round's figures to this file")
    results.add_argument("--host", metavar="NAME", help="what the JSON file calls this machine")
    results.add_argument("--chart", type=Path, metavar="SVG", help="draws the JSON file's peers")
    results.add_argument(
        "--tables", type=Path, nargs="+", default=[], metavar="FILE", help="prints JSON files as Markdown"
    )
    return parser


def _llama_bench(parser: argparse.ArgumentParser, words: list[str]) -> tuple[str, Path, list[str]]:
    """Its name, its program and the flags to try."""
    name, _, path = words[0].rpartition("=")
    program = Path(path).expanduser().absolute()
    if not (program.is_file() and os.access(program, os.X_OK)):
        parser.error(f"--llama-bench: {path} is not a program")
    return name or program.name, program, words[1:]


def parse_arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args()
    suites = arguments.suites = arguments.suites or ([] if arguments.chart or arguments.tables else ["peers"])
    arguments.llama_bench = [_llama_bench(parser, words) for words in arguments.llama_bench]
    names = [name for name, _, _ in arguments.llama_bench]
    if not set(suites) <= set(SUITES) or arguments.rounds < 1:
        parser.error(f"choose suites among {', '.join(SUITES)}, and at least 1 round")
    if not 1 <= arguments.steps <= 1024 or arguments.threads < 1:
        parser.error("--steps must be from 1 to 1024, and --threads at least 1")
    if {"release", "release-batch"} & set(suites) and not arguments.release:
        parser.error("the release suites need --release")
    if arguments.release and not (arguments.release / "bin" / "kvpass").is_file():
        parser.error(f"--release: {arguments.release} has no bin/kvpass")
    if "quantise" in suites and arguments.weights == "bf16":
        parser.error("the quantise suite needs --weights int8 or int4")
    if (arguments.chart or arguments.same_peers) and not arguments.json:
        parser.error("--chart and --same-peers need --json")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.prepare and not set(suites) <= set(PREPARED_SUITES):
        parser.error(f"--prepare is for {', '.join(PREPARED_SUITES)}")
    if arguments.llama_server and not shutil.which(arguments.llama_server[0]):
        parser.error(f"--llama-server: {arguments.llama_server[0]} is not a program")
    if len({*names, "llama.cpp"}) <= len(names):
        parser.error("give each --llama-bench a name of its own, other than llama.cpp, as NAME=PATH")
    return arguments


def _read(path: Path) -> Results:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read results from {path}: {error}")


def _results_so_far(arguments: argparse.Namespace) -> Results:
    results = {"host": "this host", "threads": arguments.threads}
    if arguments.json and arguments.json.exists():
        results = _read(arguments.json)
    if arguments.suites and results["threads"] != arguments.threads:
        sys.exit(f"{arguments.json} holds figures for --threads {results['threads']}")
    return results | ({"host": arguments.host} if arguments.host else {})


def main() -> None:
    arguments = parse_arguments()
    results = _results_so_far(arguments)
    WORK.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites:
        suite, default_model = SUITES[name]
        model = arguments.model or default_model
        try:
            found = suite(argparse.Namespace(**vars(arguments) | {"model": model}))
        except (SystemFailedError, KVPassError) as error:
            sys.exit(str(error))
        if arguments.json and found:
            results = _results_so_far(arguments)  # another run may have added to it
            results.setdefault(name, {})[row_name(model, arguments.weights)] = found
            write(arguments.json, results)
    for path in arguments.tables:
        print(markdown(_read(path)), end="\n\n")
    if arguments.chart:
        if "peers" not in results:
            sys.exit(f"{arguments.json} has no figures of the peers suite to draw")
        subprocess.run([peers_python(), HERE / "chart.py", arguments.json, arguments.chart], check=True)


if __name__ == "__main__":
    main()
