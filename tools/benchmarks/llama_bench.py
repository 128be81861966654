"""Times jobs with a llama-bench program, of llama.cpp or of a fork."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path

from jobs import Job
from rounds import WITH_HUGE_PAGES
from systems import SystemFailedError

_PROMPT_TIME = re.compile(r"prompt eval time = +([\d.]+) ms / +(\d+) tokens")


@cache
def help_of(program: Path) -> str:
    done = subprocess.run([program, "--help"], capture_output=True, errors="replace")
    return done.stdout + done.stderr


class LlamaBench:
    """Each call is a new process, so a short prefill runs twice and the second counts."""

    def __init__(self, program: str, path: str, threads: int, flags: list[str]) -> None:
        self._command = [program, "-m", path, "-t", str(threads), *flags, "-o", "json"]
        self._help = help_of(Path(program))

    def time(self, jobs: list[Job], seed: int) -> dict[Job, float]:
        """Of a prefill, a decoding, or one and then the other. It draws its own tokens."""
        if re.search(r"^ +-gp\b", self._help, re.MULTILINE):
            return self._time_together(jobs)
        return {job: self._time_alone(job) for job in jobs}

    def _time_together(self, jobs: list[Job]) -> dict[Job, float]:
        """ik_llama.cpp: `-gp` decodes after a prompt, and the warm-up is one token."""
        first, last = jobs[0], jobs[-1]
        prompt = 0 if first.steps else first.tokens
        decoding = ["-gp", f"{last.tokens},{last.steps}"] if last.steps else []
        if decoding and first.is_slow and prompt == last.tokens:  # its log has the time of that prompt
            (rate,), log = self._run("-p", 0, "-n", 0, *decoding, "-r", 1, "-v")
            if (found := _PROMPT_TIME.search(log)) and int(found[2]) == prompt:
                return {first: 1000 * prompt / float(found[1]), last: rate}
            return self._time_together([first]) | {last: rate}
        repeats = 2 if prompt and not first.is_slow else 1
        rates, _ = self._run("-p", prompt, "-n", 0, *decoding, "-r", repeats)
        return dict(zip(jobs, rates, strict=True))

    def _time_alone(self, job: Job) -> float:
        """llama.cpp: `-d` decodes after a prompt, and a prefill's warm-up is the whole prompt."""
        if job.steps:
            return self._run("-p", 0, "-n", job.steps, "-d", job.tokens, "-r", 1)[0][0]
        cold = ["--no-warmup"] if job.is_slow and "--no-warmup" in self._help else []
        return self._run("-p", job.tokens, "-n", 0, "-r", 1, *cold)[0][0]

    def _run(self, *flags: object) -> tuple[list[float], str]:
        """The rate of each test's last repetition, and the log."""
        command = [*self._command, *map(str, flags)]
        done = subprocess.run(command, capture_output=True, errors="replace", env=WITH_HUGE_PAGES)
        if done.returncode:
            raise SystemFailedError(f"llama-bench ended with {done.returncode}: {done.stderr.strip()[-300:]}")
        # A fork may print among the results.
        tests = [json.loads(text) for text in re.findall(r"^  \{$.*?^  \}", done.stdout, re.M | re.S)]
        if not 0 < len(tests) <= 1 + ("-gp" in flags):
            raise SystemFailedError(f"llama-bench ran {len(tests)} tests: give each flag one value")
        rates = [1e9 * (each["n_gen"] or each["n_prompt"]) / each["samples_ns"][-1] for each in tests]
        return rates, done.stderr
