"""Times systems in alternating rounds of one run, and reports each as a ratio to a baseline."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loss import mean_kl, reference_for
from prompts import MIXED, REWRITE
from untrained import untrained

import kvpass
from kvpass.frontend.checkpoint import find_checkpoint

HERE = Path(__file__).parent
WORK = HERE.parents[1] / "build" / "benchmark"
PEERS = HERE.parents[1] / ".venv-peers"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
LARGEST_KL = 1e-2  # between two systems' outputs; a wrong conversion gives several units
LARGEST_QUANTISED_KL = 1.0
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
    name: str
    requests: list[dict[str, Any]]  # a round's; the systems take turns at each
    prompt: list[int] | None = None  # is run first, and the systems must agree on its logits
    largest_kl: float = LARGEST_KL


def random_ids(count: int) -> list[int]:
    return np.random.default_rng(0).integers(100, 10_000, count).tolist()


def prefill(tokens: int) -> Workload:
    return Workload(
        f"prefill of {tokens}", [{"do": "prefill", "ids": random_ids(tokens)}], random_ids(tokens)
    )


def decode(depth: int, steps: int = 32) -> Workload:
    ids = random_ids(depth + steps)
    return Workload(
        f"decode at depth {depth}", [{"do": "decode", "ids": ids[depth:], "depth": depth}], ids[:depth]
    )


def generation(name: str, prompts: Sequence[str], max_tokens: int) -> Workload:
    return Workload(
        name, [{"do": "generate", "prompt": prompt, "max_tokens": max_tokens} for prompt in prompts]
    )


def artifact(model: str, **options: Any) -> str:
    folder = WORK / "-".join([Path(model).name, *(f"{key}={value}" for key, value in options.items())])
    return str(kvpass.export_model(model, folder, **options))


def exported(name: str, model: str, threads: int, *, is_baseline: bool = False, **options: Any) -> System:
    settings = {"path": artifact(model, **options), "threads": threads}
    return System(name, "kvpass", settings, is_baseline=is_baseline)


def variant(baseline: System, name: str, **settings: Any) -> System:
    return System(name, baseline.kind, baseline.settings | settings)


def peers_python() -> Path:
    python, wanted, stamp = PEERS / "bin" / "python", HERE / "peers.txt", PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print("building llama.cpp for this CPU", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        stamp.write_text(wanted.read_text())
    return python


def llama_cpp(model: str, kind: str, threads: int) -> list[System]:
    python, plain, gguf = (
        peers_python(),
        *(WORK / f"{Path(model).name}-{each.lower()}.gguf" for each in ("F16", kind)),
    )
    if not plain.exists():
        subprocess.run([python, HERE / "to_gguf.py", find_checkpoint(model).folder, plain], check=True)
    if not gguf.exists():
        subprocess.run([python, HERE / "quantise_gguf.py", plain, kind, gguf], check=True)
    return [
        System(
            f"llama.cpp {kind}{suffix}",
            "llama.cpp",
            {"path": str(gguf), "threads": threads, "flash_attention": bool(suffix)},
            python,
            True,
        )
        for suffix in ("", ", flash attention")
    ]


def against_peers(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads = arguments.model or SMALL, arguments.threads
    eager = System(
        "transformers f32", "transformers", {"path": str(find_checkpoint(model).folder), "threads": threads}
    )
    systems = [exported("kvpass", model, threads), *llama_cpp(model, "F16", threads), eager]
    return systems, [prefill(512), decode(64), decode(2048)]


def quantised(weights: str, kind: str, arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads = arguments.model or SMALL, arguments.threads
    systems = [
        exported(f"kvpass {weights}", model, threads, weights=weights),
        *llama_cpp(model, kind, threads),
    ]
    report_loss(systems[:2], model)
    return systems, [replace(each, largest_kl=LARGEST_QUANTISED_KL) for each in (prefill(512), decode(64))]


def with_an_int8_cache(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads = arguments.model or SMALL, arguments.threads
    systems = [
        exported("int8 cache", model, threads, kv_dtype="int8"),
        exported("f16 cache", model, threads, is_baseline=True),
    ]
    report_loss(systems, model)
    return systems, [prefill(512), decode(2048)]


def against_context(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, threads = arguments.model or SMALL, arguments.threads
    large = exported("--context 8192", model, threads, context=8192)
    return [large, exported("--context 256", model, threads, is_baseline=True, context=256)], [decode(16)]


def against_one_device(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    model, devices = arguments.model or MEDIUM, arguments.threads
    systems = [
        exported(f"{devices} one-thread devices", model, devices, devices=devices),
        exported("1 one-thread device", model, 1, is_baseline=True),
        exported(f"1 device with {devices} threads", model, devices),
    ]
    return systems, [prefill(512), decode(64)]


def checking_drafts(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    one = exported("1 token a call", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return [variant(one, "5 tokens a call", per_call=5), one], [decode(64, steps=10)]


def with_a_draft(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    alone = exported("alone", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return [variant(alone, "--draft", draft=artifact(SMALL)), alone], [generation("mixed prompts", MIXED, 64)]


def with_a_useless_draft(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    alone = exported("alone", arguments.model or MEDIUM, arguments.threads, is_baseline=True)
    useless = variant(alone, "--draft of random weights", draft=artifact(str(untrained(SMALL, WORK))))
    return [useless, alone], [generation("a story", MIXED[3:4], 128)]


def with_prompt_lookup(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    alone = exported("alone", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return [variant(alone, "--prompt-lookup", prompt_lookup=True), alone], [
        generation("rewrite", [REWRITE], 256)
    ]


def several_sequences(arguments: argparse.Namespace) -> tuple[list[System], list[Workload]]:
    options = {"is_baseline": True, "max_sequences": 8, "context": 1024}
    one = exported("1 sequence", arguments.model or MEDIUM, arguments.threads, **options)
    return [variant(one, "8 sequences", sequences=8), one], [decode(64)]


SUITES = {
    "peers": against_peers,
    "int8": partial(quantised, "int8", "Q8_0"),
    "int4": partial(quantised, "int4", "Q4_0"),
    "int8-cache": with_an_int8_cache,
    "context": against_context,
    "devices": against_one_device,
    "check": checking_drafts,
    "draft": with_a_draft,
    "useless-draft": with_a_useless_draft,
    "lookup": with_prompt_lookup,
    "sequences": several_sequences,
}


def start(stack: ExitStack, system: System) -> Callable[..., Any]:
    command = [system.python, HERE / "worker.py", system.kind, json.dumps(system.settings)]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def ask(**request: Any) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit(f"{system.name} stopped"))

    return ask


def report_loss(systems: list[System], model: str) -> None:
    texts, reference = reference_for(
        find_checkpoint(model).folder, WORK / f"{Path(model).name}-reference.npz"
    )
    print(f"{f'against f32, on {len(reference)} tokens':36}{'mean KL':>9}{'file, MB':>10}")
    for system in systems:
        path, scratch, logits = Path(system.settings["path"]), WORK / "logits.npy", []
        with ExitStack() as stack:
            ask = start(stack, system)
            for text in texts:
                ask(do="score", ids=text, file=str(scratch))
                logits.append(np.load(scratch))
        files = [path] if path.is_file() else [path / "model.irpa", path / "model.vmfb"]
        size = sum(each.stat().st_size for each in files)
        print(f"  {system.name:34}{mean_kl(reference, np.concatenate(logits)):9.2e}{size / 1e6:10.1f}")


def check_agreement(workers: dict[str, Callable[..., Any]], workload: Workload) -> None:
    logits = {name: ask(do="prefill", ids=workload.prompt)["output"] for name, ask in workers.items()}
    last = list(logits)[-1]
    for name, own in logits.items():
        if not mean_kl(np.array([logits[last]]), np.array([own])) < workload.largest_kl:
            sys.exit(f"{name} and {last} disagree, so their times cannot be compared")


def one_round(workers: dict[str, Callable[..., Any]], workload: Workload, number: int) -> dict[str, float]:
    answers: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
    for turn, request in enumerate(workload.requests, number):
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            time.sleep(SETTLING_SECONDS)
            answers[name].append(workers[name](**request))
        if request["do"] == "generate" and len({tuple(each[-1]["output"]) for each in answers.values()}) > 1:
            print(f"the answers to {request['prompt']!r:.40} differ", file=sys.stderr)
    return {
        name: sum(each["tokens"] for each in own) / sum(each["seconds"] for each in own)
        for name, own in answers.items()
    }


def measure(
    systems: list[System], workloads: list[Workload], rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Tokens per second, by workload and system, for each round."""
    rates: dict[str, dict[str, list[float]]] = {}
    with ExitStack() as stack:
        workers = {system.name: start(stack, system) for system in systems}
        for workload in workloads:
            if workload.prompt:
                check_agreement(workers, workload)
            else:  # so that no round pays for paging the weights in
                one_round(workers, generation("", MIXED[:1], 4), 0)
            results = [one_round(workers, workload, number) for number in range(rounds)]
            rates[workload.name] = {name: [each[name] for each in results] for name in workers}
    return rates


def report(systems: list[System], rates: dict[str, dict[str, list[float]]]) -> None:
    for workload, by_system in rates.items():
        baselines = [by_system[system.name] for system in systems if system.is_baseline]
        baseline = max(baselines, key=statistics.median)
        print(f"{workload:36}{'tokens/s':>9}{'ratio':>8}  quartiles of the rounds' ratios")
        for name, own in by_system.items():
            low, middle, high = statistics.quantiles([a / b for a, b in zip(own, baseline, strict=True)])
            print(f"  {name:34}{statistics.median(own):9.1f}{middle:7.2f}x  {low:.2f} to {high:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES), help="default: all")
    parser.add_argument("--model", help="default: the SmolLM2 that docs/performance.md names")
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
