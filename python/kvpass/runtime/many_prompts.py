"""Answers many prompts, starting the next one as soon as a slot is free."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvpass.runtime.model import Model
from kvpass.runtime.sampling import Sampler
from kvpass.runtime.sequence import Sequence


@dataclass
class Job:
    prompt: list[int]
    sampler: Sampler
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # why it ended: "end", "length" or "context"

    def text(self, model: Model) -> str:
        return "".join(map(model._tokenizer.stream(self.prompt), self.tokens))


def _advance(job: Job, token: int, model: Model) -> None:
    if token in model._manifest.text.end_tokens:
        job.finish = "end"
        return
    job.tokens += model._token_ids([token])
    if len(job.tokens) == job.max_tokens:
        job.finish = "length"
    elif len(job.prompt) + len(job.tokens) > model.context:
        job.finish = "context"


def run_jobs(model: Model, jobs: list[Job]) -> Iterator[Job]:
    """Yields the jobs in their order, each once it is finished. New prompts share a call with the others."""
    for job in jobs:
        job.finish = None if job.max_tokens else "length"
    waiting, unreported = deque(job for job in jobs if not job.finish), deque(jobs)
    with ExitStack() as stack:
        free = [stack.enter_context(model.new_sequence()) for _ in range(model._interface.max_sequences)]
        running: dict[Sequence, Job] = {}
        while unreported:
            while waiting and free:
                sequence = free.pop()
                sequence.truncate(0)
                running[sequence] = waiting.popleft()
            if running:
                runs = [(sequence, job.tokens[-1:] or job.prompt, 1) for sequence, job in running.items()]
                greedy = all(job.sampler.is_greedy for job in running.values())
                for (sequence, job), row in zip(
                    list(running.items()), model._append(runs, greedy), strict=True
                ):
                    _advance(job, int(row) if greedy else job.sampler.choose(row), model)
                    if job.finish:
                        del running[sequence]
                        free.append(sequence)
            while unreported and unreported[0].finish:
                yield unreported.popleft()
