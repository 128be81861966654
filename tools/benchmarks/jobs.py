"""A prefill or a run of decode steps, as the `peers` suite asks any engine for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    tokens: int  # in the prompt, or held before the decoding
    steps: int = 0  # none in a prefill
    is_slow: bool = False  # a prefill so long that touching its buffers for the first time does not count

    @property
    def name(self) -> str:
        return f"decode at depth {self.tokens}" if self.steps else f"prefill of {self.tokens}"
