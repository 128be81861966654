"""Times systems in alternating rounds, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from loss import mean_kl
from prompts import MIXED
from results import ratios
from systems import HERE, System, SystemFailedError

LARGEST_KL = 1e-2  # between two systems' outputs; a wrong conversion gives several units
LARGEST_QUANTISED_KL = 1.0
LARGEST_REGRET = 1.0  # where a system gives no logits: how far its token's is below the best, beyond the KL
SETTLING_SECONDS = 0.2  # for the last system's workers to stop spinning
DECODED_TOKENS = 32
# kvpass asks for huge pages itself. For llama.cpp's buffers and repacked weights, malloc is told to.
WITH_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | dict(os.environ)

Ask = Callable[..., Any]
Rates = dict[str, list[float]]  # by system, for each round


@dataclass(frozen=True)
class Workload:
    name: str
    requests: Callable[[int], list[dict[str, Any]]]  # of a round; the systems take turns at each
    prompt: list[int] | None = None  # is run first, and the systems must agree on its logits


def random_ids(count: int, seed: int | list[int] = 0) -> list[int]:
    return np.random.default_rng(seed).integers(100, 8192, count).tolist()


def prefill(tokens: int) -> Workload:
    """Each round has other tokens, as a system may remember its prompts."""

    def requests(number: int) -> list[dict[str, Any]]:
        return [{"do": "prefill", "ids": random_ids(tokens, [number, tokens])}]

    return Workload(f"prefill of {tokens}", requests, random_ids(min(tokens, 128)))


def decode(depth: int, steps: int = DECODED_TOKENS) -> Workload:
    ids = random_ids(depth + steps)
    request = {"do": "decode", "ids": ids[depth:], "depth": depth}
    return Workload(f"decode at depth {depth}", lambda number: [request], ids[:depth])


def generation(name: str, prompts: Sequence[str], max_tokens: int) -> Workload:
    requests = [{"do": "generate", "prompt": prompt, "max_tokens": max_tokens} for prompt in prompts]
    return Workload(name, lambda number: requests)


def start(stack: ExitStack, system: System) -> Ask:
    command: list[Any] = [*system.launcher, system.python, HERE / "worker.py"]
    command += [system.kind, json.dumps(system.settings)]
    environment = WITH_HUGE_PAGES if system.kind == "llama.cpp" else None
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    )

    def ask(**request: Any) -> Any:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # past the buffer, or closing it would fail too
            os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        if not (line := process.stdout.readline()):
            raise SystemFailedError(f"{system.name} stopped")
        return json.loads(line)

    return ask


def largest_kl_for(weights: str) -> float:
    return LARGEST_KL if weights == "bf16" else LARGEST_QUANTISED_KL


def agrees(expected: np.ndarray, output: np.ndarray, largest_kl: float = LARGEST_KL) -> bool:
    """`output` is logits, or only the greedy token."""
    if output.ndim == 0:
        return bool(expected.max() - expected[output] < LARGEST_REGRET + largest_kl)
    return mean_kl(expected[None], output[None]) < largest_kl


def check_agreement(workers: dict[str, Ask], workload: Workload, largest_kl: float) -> None:
    outputs = {
        name: np.array(ask(do="prefill", ids=workload.prompt)["output"]) for name, ask in workers.items()
    }
    first, expected = next(iter(outputs.items()))
    for name, own in outputs.items():
        if not agrees(expected, own, largest_kl):
            raise SystemFailedError(f"{name} and {first} disagree, so their times cannot be compared")


def one_round(workers: dict[str, Ask], workload: Workload, number: int) -> dict[str, float]:
    answers: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
    for turn, request in enumerate(workload.requests(number), number):
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            time.sleep(SETTLING_SECONDS)
            answers[name].append(workers[name](**request))
        if request["do"] == "generate" and len({tuple(each[-1]["output"]) for each in answers.values()}) > 1:
            print(f"the answers to {request['prompt']!r:.40} differ", file=sys.stderr)
    return {
        name: sum(each["tokens"] for each in own) / sum(each["seconds"] for each in own)
        for name, own in answers.items()
    }


def ratio_of(own: list[float], baseline: list[float]) -> str:
    low, middle, high = ratios(own, baseline)
    return f"{middle:7.2f}x  {low:.2f} to {high:.2f}"


def report(name: str, systems: list[System], rates: Rates) -> None:
    baseline = max((rates[each.name] for each in systems if each.is_baseline), key=statistics.median)
    print(f"{name:36}{'tokens/s':>9}{'ratio':>8}  quartiles of the rounds' ratios")
    for system, own in rates.items():
        print(f"  {system:34}{statistics.median(own):9.1f}{ratio_of(own, baseline)}", flush=True)


def measure(
    systems: list[System], workloads: list[Workload], rounds: int, largest_kl: float = LARGEST_KL
) -> dict[str, Rates]:
    """Tokens per second, by workload."""
    rates = {}
    with ExitStack() as stack:
        workers = {system.name: start(stack, system) for system in systems}
        for workload in workloads:
            if workload.prompt:
                check_agreement(workers, workload, largest_kl)
            else:  # so that no round pays for paging the weights in
                one_round(workers, generation("", MIXED[:1], 4), 0)
            results = [one_round(workers, workload, number) for number in range(rounds)]
            rates[workload.name] = {name: [each[name] for each in results] for name in results[0]}
            report(workload.name, systems, rates[workload.name])
    return rates
