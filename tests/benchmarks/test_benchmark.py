"""tools/benchmark's choice of peers and its tables, with made-up rates and a mock of llama-bench."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

TOOLS = Path(__file__).parents[2] / "tools" / "benchmarks"
sys.path.append(str(TOOLS))

from contest import Contest  # noqa: E402
from jobs import Job  # noqa: E402
from llama_bench import LlamaBench  # noqa: E402
from peers import Setting  # noqa: E402
from results import LIMIT, OWN, WORKLOADS, read, write  # noqa: E402
from systems import SystemFailedError  # noqa: E402
from tables import markdown  # noqa: E402

TRIAL, JOBS = [Job(128), Job(16, 8)], [Job(2048), Job(2048, 8)]


class FakeEngines:
    """`rates` has each engine's prefill and decoding in the trial, and then in the jobs."""

    def __init__(self, rates, wrong=()):
        self.rates, self.wrong, self.timed = rates, wrong, []

    def output(self, name):
        return np.array([0.0, 9.0] if name in self.wrong else [9.0, 0.0])

    def time(self, name, jobs):
        self.timed += [name] * (jobs != TRIAL)
        return {job: self.rates[name][[*TRIAL, *JOBS].index(job)] for job in jobs}

    def keep(self, names):
        pass


def finalists_of(rates, wrong=(), credits=None):
    engines = FakeEngines({OWN: [1, 1, 1, 1]} | {f"{name} F16": rates[name] for name in rates}, wrong)
    limits = SimpleNamespace(ceiling=lambda job: 2, credit=lambda kind, job: (credits or {}).get(kind, 1))
    contest = Contest(engines, [Setting(name, "F16", "", name, str, {}) for name in rates], limits)
    contest.trial(TRIAL, 1e-2)
    first = contest.first_round(JOBS)
    return [[name[0] for name in contest.finalists(job, first[job])] for job in JOBS], contest, engines


def test_a_peer_that_is_best_only_at_depth_is_found():
    found, _, engines = finalists_of({"a": [100, 50, 80, 20], "b": [60, 40, 50, 35], "c": [30, 10, 20, 9]})
    assert found == [["a"], ["b"]]
    assert "c F16" not in engines.timed


def test_the_trials_best_is_timed_when_the_host_has_become_faster():
    assert finalists_of({"a": [70, 50, 140, 100], "b": [100, 30, 200, 60]})[0] == [["b"], ["a"]]


def test_peers_are_ranked_for_equal_work():
    assert finalists_of({"a": [100, 50] * 2, "b": [60, 30] * 2}, credits={"b": 2})[0] == [["b"], ["b"]]


def test_a_peer_with_other_logits_is_recorded_and_not_timed():
    found, contest, _ = finalists_of({"a": [100, 50] * 2, "b": [60, 30] * 2}, wrong=["a F16"])
    assert found == [["b"], ["b"]]
    assert list(contest.failures) == ["a F16"]
    with pytest.raises(SystemFailedError, match="no peer"):
        finalists_of({"a": [100, 50] * 2}, wrong=["a F16"])


def mock_llama_bench(folder, usage, tests, status=0):
    program = folder / "llama-bench"
    program.write_text(
        f"#!/bin/sh\n[ $1 = --help ] && echo '  {usage} <n>' && exit\necho \"$@\" >{folder}/flags\n"
        f"echo 'repacked 9 tensors'\necho '{json.dumps(tests, indent=2)}'\nexit {status}\n"
    )
    program.chmod(0o755)
    return LlamaBench(str(program), "model.gguf", 2, ["-fa", "1"])


@pytest.mark.parametrize("usage, flags", [("-d", "-n 8 -d 64"), ("-gp", "-n 0 -gp 64,8")])
def test_llama_bench_decodes_at_a_depth(tmp_path, usage, flags):
    bench = mock_llama_bench(tmp_path, usage, [{"n_prompt": 64, "n_gen": 8, "samples_ns": [5e8]}])
    assert bench.time([Job(64, 8)], 0) == {Job(64, 8): 16}
    assert f"-t 2 -fa 1 -o json -p 0 {flags}" in (tmp_path / "flags").read_text()


@pytest.mark.parametrize("count, status", [(0, 0), (2, 0), (1, 3)])
def test_llama_bench_must_give_one_result_for_a_job(tmp_path, count, status):
    tests = [{"n_prompt": 64, "n_gen": 0, "samples_ns": [1]}] * count
    with pytest.raises(SystemFailedError):
        mock_llama_bench(tmp_path, "-gp", tests, status).time([Job(64)], 0)


def test_tables_have_the_wide_models_first_and_mark_losses(tmp_path):
    def row(credit):
        rates = {OWN: [150, 150], "ik F16, -fa 1": [100, 100], LIMIT: [200, 200]}
        return {"product": "int16", "steps": 8, "failed": {}, "trial": {"": {"ik F16, -fa 1": 1}}} | {
            "rates": dict.fromkeys(WORKLOADS, rates),
            "credit": dict.fromkeys(WORKLOADS, {"ik F16, -fa 1": credit}),  # noqa: RUF024
        }

    rows = {"small bf16": row(1), "a-widths int4": row(1), "a-widths bf16": row(2)}
    write(tmp_path / "speed.json", {"host": "Zen", "threads": 2, "peers": rows})
    lines = [line for line in markdown(read(tmp_path / "speed.json")).splitlines() if "of 512" in line]
    work, share = "prefill of 512 | 150 | ik F16, -fa 1", "75% of the int16 peak"
    assert lines == [
        f"| a-widths | bf16 | {work} | 200 (100 as timed) | **0.75** (0.75 to 0.75) | {share} |",
        f"| | int4 | {work} | 100 | 1.50 (1.50 to 1.50) | {share} |",
        f"| small | bf16 | {work} | 100 | 1.50 (1.50 to 1.50) | {share} |",
    ]


@pytest.mark.parametrize(
    "words, message",
    [
        (["--llama-bench", "missing"], "is not a program"),
        (["quantise"], "needs --weights"),
        (["--json", "old.json"], "names no host"),
        (["--json", "four.json"], "--threads 4"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, words, message):
    (tmp_path / "old.json").write_text("{}")
    write(tmp_path / "four.json", {"host": "Zen", "threads": 4})
    command = [sys.executable, TOOLS / "compare.py", *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode and message in done.stderr
