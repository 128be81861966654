"""Starts the systems of the `peers` suite when they are needed, and asks each for jobs in its own way."""

import time
from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
from jobs import Job
from llama_bench import LlamaBench
from rounds import SETTLING_SECONDS, random_ids, start
from systems import System

CHECKED_TOKENS = 32


class Worker:
    def __init__(self, stack: ExitStack, system: System) -> None:
        self._ask = start(stack, system)
        self._warm_lengths: set[int] = set()
        self.output = np.array(self._ask(do="prefill", ids=random_ids(CHECKED_TOKENS))["output"])
        self._held = CHECKED_TOKENS

    def time(self, jobs: list[Job], seed: int) -> dict[Job, float]:
        """Each seed gives other tokens, as a system may remember its prompts."""
        return {job: (self._decode if job.steps else self._prefill)(job, seed) for job in jobs}

    def _prefill(self, job: Job, seed: int) -> float:
        if not job.is_slow and job.tokens not in self._warm_lengths:
            self._fill(job.tokens, [seed, 1])
        return job.tokens / self._fill(job.tokens, [seed, 2])

    def _decode(self, job: Job, seed: int) -> float:
        if self._held != job.tokens:
            self._fill(job.tokens, [seed, 3])
        answer = self._ask(do="decode", ids=random_ids(job.steps, [seed, 4]), depth=job.tokens)
        return job.steps / answer["seconds"]

    def _fill(self, tokens: int, seed: list[int]) -> float:
        self._held = tokens
        self._warm_lengths.add(tokens)
        return self._ask(do="prefill", ids=random_ids(tokens, [*seed, tokens]))["seconds"]


class Engines:
    def __init__(self, systems: list[System]) -> None:
        self._systems = {system.name: system for system in systems}
        self._running: dict[str, tuple[ExitStack, Worker | LlamaBench]] = {}
        self._seed = 0

    def output(self, name: str) -> np.ndarray | None:
        """For one fixed prompt: logits, a token, or from a llama-bench nothing."""
        engine = self._engine(name)
        return engine.output if isinstance(engine, Worker) else None

    def time(self, name: str, jobs: list[Job]) -> dict[Job, float]:
        """Tokens a second."""
        engine = self._engine(name)
        self._seed += 1
        time.sleep(SETTLING_SECONDS)
        return engine.time(jobs, self._seed)

    def keep(self, names: Collection[str]) -> None:
        """Stops the others: all of them would not fit in memory."""
        for name in self._running.keys() - set(names):
            self._running.pop(name)[0].close()

    def close(self) -> None:
        self.keep([])

    def _engine(self, name: str) -> Worker | LlamaBench:
        if name not in self._running:
            system = self._systems[name]
            with ExitStack() as stack:
                is_program = system.kind == "llama-bench"
                engine = LlamaBench(**system.settings) if is_program else Worker(stack, system)
                self._running[name] = stack.pop_all(), engine
        return self._running[name][1]
