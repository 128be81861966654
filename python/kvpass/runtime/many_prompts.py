"""Answers many prompts, starting the next one as soon as a slot is free."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvpass.errors import KVPassError
from kvpass.runtime.answer import Answer, Token
from kvpass.runtime.batch import NotFiniteError
from kvpass.runtime.model import Model
from kvpass.runtime.sequence import Sequence


@dataclass
class Job:
    answer: Answer
    tokens: list[Token] = field(default_factory=list)
    error: str | None = None

    def fail(self, error: KVPassError) -> None:
        self.error = str(error)
        self.tokens += self.answer.end("error")


def _step(model: Model, running: dict[Sequence, Job]) -> None:
    runs = [(sequence, job.answer.ids[-1:] or job.answer.prompt, 1) for sequence, job in running.items()]
    try:
        rows = model._append(runs, not any(job.answer.needs_logits for job in running.values()))
    except NotFiniteError as error:  # the call changed nothing, so the others take the next step without them
        for sequence, job in running.items():
            if sequence._slot in error.slots:
                job.fail(error)
        return
    for job, row in zip(running.values(), rows, strict=True):
        answer = job.answer
        job.tokens += answer.add(token := answer.choose(row))
        if answer.finish:
            continue
        if token >= model._interface.vocab_size:
            job.fail(KVPassError(f"the model chose the token {token}, for which it has no embedding"))
        elif len(answer.prompt) + len(answer.ids) > model.context:
            job.tokens += answer.end("context")


def run_jobs(model: Model, jobs: list[Job]) -> Iterator[Job]:
    """Yields the jobs in their order, each once it is finished. New prompts share a call with the others."""
    waiting, unreported = deque(job for job in jobs if not job.answer.finish), deque(jobs)
    with ExitStack() as stack:
        free = [stack.enter_context(model.new_sequence()) for _ in range(model._interface.max_sequences)]
        running: dict[Sequence, Job] = {}
        while unreported:
            while waiting and free:
                sequence = free.pop()
                sequence.truncate(0)
                running[sequence] = waiting.popleft()
            if running:
                _step(model, running)
            for sequence in [each for each, job in running.items() if job.answer.finish]:
                del running[sequence]
                free.append(sequence)
            while unreported and unreported[0].answer.finish:
                yield unreported.popleft()
