"""Times systems in alternating rounds of one run, and reports each as a ratio to a baseline."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import kvpass
from kvpass.frontend.checkpoint import find_checkpoint

HERE = Path(__file__).parent
WORK = HERE.parents[1] / "build" / "benchmark"
PEERS = HERE.parents[1] / ".venv-peers"
SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST_KL = 1e-2  # between two systems' outputs; a wrong conversion gives several units
SETTLING_SECONDS = 0.2  # for the last system's workers to stop spinning


@dataclass(frozen=True)
class System:
    name: str
    kind: str
    settings: dict[str, Any]
    python: Path = Path(sys.executable)
    is_baseline: bool = False  # of several, the fastest counts


@dataclass(frozen=True)
class Workload:
    tokens: int
    is_decode: bool

    def __str__(self) -> str:
        return f"decode at depth {self.tokens}" if self.is_decode else f"prefill of {self.tokens}"


def exported(name: str, model: str, threads: int, *, is_baseline: bool = False, **options: Any) -> System:
    folder = WORK / "-".join([Path(model).name, *(f"{key}={value}" for key, value in options.items())])
    settings = {"path": str(kvpass.export_model(model, folder, **options)), "threads": threads}
    return System(name, "kvpass", settings, is_baseline=is_baseline)


def peers_python() -> Path:
    python, wanted, stamp = PEERS / "bin" / "python", HERE / "peers.txt", PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print("building llama.cpp for this CPU", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        stamp.write_text(wanted.read_text())
    return python


def against_peers(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads, python = arguments.model or SMALL, arguments.threads, peers_python()
    own, checkpoint = exported("kvpass", model, threads), find_checkpoint(model).folder
    gguf = WORK / f"{Path(model).name}-f16.gguf"
    if not gguf.exists():
        subprocess.run([python, HERE / "to_gguf.py", checkpoint, gguf], check=True)
    llama = {"path": str(gguf), "threads": threads}
    systems = [
        own,
        System("llama.cpp F16", "llama.cpp", llama | {"flash_attention": False}, python, True),
        System(
            "llama.cpp F16, flash attention", "llama.cpp", llama | {"flash_attention": True}, python, True
        ),
        System("transformers f32", "transformers", {"path": str(checkpoint), "threads": threads}),
    ]
    return systems, [Workload(512, False), Workload(64, True), Workload(2048, True)]


def against_context(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads = arguments.model or SMALL, arguments.threads
    large = exported("--context 8192", model, threads, context=8192)
    return [large, exported("--context 256", model, threads, is_baseline=True, context=256)], [
        Workload(16, True)
    ]


def against_one_device(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, devices = arguments.model or MEDIUM, arguments.threads
    systems = [
        exported(f"{devices} one-thread devices", model, devices, devices=devices),
        exported("1 one-thread device", model, 1, is_baseline=True),
        exported(f"1 device with {devices} threads", model, devices),
    ]
    return systems, [Workload(512, False), Workload(64, True)]


SUITES = {"peers": against_peers, "context": against_context, "devices": against_one_device}


def start(stack: ExitStack, system: System) -> Callable[..., Any]:
    command = [system.python, HERE / "worker.py", system.kind, json.dumps(system.settings)]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def ask(**request: Any) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit(f"{system.name} stopped"))

    return ask


def kl(first: list[float], second: list[float]) -> float:
    own, other = (np.array(each) - np.logaddexp.reduce(each) for each in (first, second))
    return float(np.exp(own) @ (own - other))


def measure(
    systems: list[System], workloads: list[Workload], rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Tokens per second, by workload and system, for each round."""
    rates: dict[str, dict[str, list[float]]] = {}
    with ExitStack() as stack:
        workers = {system.name: start(stack, system) for system in systems}
        for workload in workloads:
            ids = np.random.default_rng(0).integers(100, 10_000, workload.tokens + 32).tolist()
            logits = {name: ask(do="fill", ids=ids[: workload.tokens]) for name, ask in workers.items()}
            for name, own in logits.items():
                if not kl(logits[systems[-1].name], own) < LARGEST_KL:
                    sys.exit(f"{name} and {systems[-1].name} disagree, so their times cannot be compared")
            timed, depth = (
                (ids[-32:], workload.tokens) if workload.is_decode else (ids[: workload.tokens], None)
            )
            rates[str(workload)] = {name: [] for name in workers}
            for number in range(rounds):
                for name in list(workers)[:: -1 if number % 2 else 1]:
                    time.sleep(SETTLING_SECONDS)
                    rates[str(workload)][name].append(workers[name](do="time", ids=timed, depth=depth))
    return rates


def report(systems: list[System], rates: dict[str, dict[str, list[float]]]) -> None:
    for workload, by_system in rates.items():
        baselines = [by_system[system.name] for system in systems if system.is_baseline]
        baseline = max(baselines, key=statistics.median)
        print(f"{workload:34}{'tokens/s':>9}{'ratio':>8}  quartiles of the rounds' ratios")
        for name, own in by_system.items():
            low, middle, high = statistics.quantiles([a / b for a, b in zip(own, baseline, strict=True)])
            print(f"  {name:32}{statistics.median(own):9.1f}{middle:7.2f}x  {low:.2f} to {high:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES), help="default: all")
    parser.add_argument("--model", help="default: SmolLM2-135M, and -360M for devices")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures")
    arguments = parser.parse_args()
    if not set(arguments.suites) <= set(SUITES) or arguments.rounds < 2:
        parser.error(f"choose suites among {', '.join(SUITES)}, and at least 2 rounds")
    results = {}
    for suite in arguments.suites or SUITES:
        systems, workloads = SUITES[suite](arguments)
        results[suite] = measure(systems, workloads, arguments.rounds)
        report(systems, results[suite])
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
