"""Times systems in alternating rounds, each in a process of its own."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from loss import mean_kl
from prompts import MIXED
from systems import HERE, System

LARGEST_KL = 1e-2  # between two systems' outputs; a wrong conversion gives several units
LARGEST_REGRET = 1.0  # where a system gives no logits: how far its token's is below the best
SETTLING_SECONDS = 0.2  # for the last system's workers to stop spinning
DECODED_TOKENS = 32

Ask = Callable[..., Any]
Rates = dict[str, list[float]]  # by system, for each round


@dataclass(frozen=True)
class Workload:
    name: str
    requests: Callable[[int], list[dict[str, Any]]]  # of a round; the systems take turns at each
    prompt: list[int] | None = None  # is run first, and the systems must agree on its logits
    largest_kl: float = LARGEST_KL
    ceiling: Callable[[], float] | None = None  # the rate that the machine allows just now


def random_ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(100, 10_000, count).tolist()


def prefill(tokens: int) -> Workload:
    """Each round has other tokens, as a system may remember its prompts."""

    def requests(number: int) -> list[dict[str, Any]]:
        return [{"do": "prefill", "ids": random_ids(tokens, number + 1)}]

    return Workload(f"prefill of {tokens}", requests, random_ids(min(tokens, 128)))


def decode(depth: int, steps: int = DECODED_TOKENS) -> Workload:
    ids = random_ids(depth + steps)
    request = {"do": "decode", "ids": ids[depth:], "depth": depth}
    return Workload(f"decode at depth {depth}", lambda number: [request], ids[:depth])


def generation(name: str, prompts: Sequence[str], max_tokens: int) -> Workload:
    requests = [{"do": "generate", "prompt": prompt, "max_tokens": max_tokens} for prompt in prompts]
    return Workload(name, lambda number: requests)


def start(stack: ExitStack, system: System) -> Ask:
    command = [system.python, HERE / "worker.py", system.kind, json.dumps(system.settings)]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def ask(**request: Any) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit(f"{system.name} stopped"))

    return ask


def check_agreement(workers: dict[str, Ask], workload: Workload) -> None:
    outputs = {
        name: np.array(ask(do="prefill", ids=workload.prompt)["output"]) for name, ask in workers.items()
    }
    first, expected = next(iter(outputs.items()))
    for name, own in outputs.items():
        if own.ndim == 0:
            agrees = expected.max() - expected[own] < LARGEST_REGRET
        else:
            agrees = mean_kl(expected[None], own[None]) < workload.largest_kl
        if not agrees:
            sys.exit(f"{name} and {first} disagree, so their times cannot be compared")


def one_round(workers: dict[str, Ask], workload: Workload, number: int) -> dict[str, float]:
    answers: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
    ceilings = []
    for turn, request in enumerate(workload.requests(number), number):
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            time.sleep(SETTLING_SECONDS)
            ceiling = workload.ceiling if name == next(iter(workers)) else None
            ceilings += [ceiling()] if ceiling else []
            answers[name].append(workers[name](**request))
            ceilings += [ceiling()] if ceiling else []
        if request["do"] == "generate" and len({tuple(each[-1]["output"]) for each in answers.values()}) > 1:
            print(f"the answers to {request['prompt']!r:.40} differ", file=sys.stderr)
    return {
        name: sum(each["tokens"] for each in own) / sum(each["seconds"] for each in own)
        for name, own in answers.items()
    } | ({"the machine's limit": statistics.mean(ceilings)} if ceilings else {})


def ratio_of(own: list[float], baseline: list[float]) -> str:
    ratios = [a / b for a, b in zip(own, baseline, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:7.2f}x  {low:.2f} to {high:.2f}"


def report(name: str, systems: list[System], rates: Rates) -> None:
    baseline = max((rates[each.name] for each in systems if each.is_baseline), key=statistics.median)
    print(f"{name:36}{'tokens/s':>9}{'ratio':>8}  quartiles of the rounds' ratios")
    for system, own in rates.items():
        print(f"  {system:34}{statistics.median(own):9.1f}{ratio_of(own, baseline)}", flush=True)
    if limit := rates.get("the machine's limit"):
        print(f"  {'our share of that':43}{ratio_of(rates[systems[0].name], limit)}", flush=True)


def measure(systems: list[System], workloads: list[Workload], rounds: int) -> dict[str, Rates]:
    """Tokens per second, by workload."""
    rates = {}
    with ExitStack() as stack:
        workers = {system.name: start(stack, system) for system in systems}
        for workload in workloads:
            if workload.prompt:
                check_agreement(workers, workload)
            else:  # so that no round pays for paging the weights in
                one_round(workers, generation("", MIXED[:1], 4), 0)
            results = [one_round(workers, workload, number) for number in range(rounds)]
            rates[workload.name] = {name: [each[name] for each in results] for name in results[0]}
            report(workload.name, systems, rates[workload.name])
    return rates
