"""The suites that watch whole commands: their time from the start, and their memory."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prompts import MIXED
from rounds import random_ids, ratio_of
from systems import LARGE, SMALL, WORK, artifact, folder_of, gguf, openvino_export, peers_python

KVPASS = Path(sys.executable).with_name("kvpass")
SCRATCH = WORK / "scratch"
POLLING_SECONDS = 0.02
LLAMA_CPP = """
import sys, llama_cpp
threads = int(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)
answer = model.create_chat_completion([{"role": "user", "content": sys.argv[3]}], max_tokens=1, temperature=0)
print(answer["choices"][0]["message"]["content"], flush=True)
"""


def _field(process: int, name: str) -> int:
    """Bytes, of the process and all that it has started."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
        own = 1024 * int(next(line for line in lines if line.startswith(f"{name}:")).split()[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return own + sum(_field(int(child), name) for child in children)
    return 0


def watch(command: list[Any], field: str = "RssAnon") -> tuple[float, int]:
    """Its seconds, and the peak of a field of its status."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _field(process.pid, field))
            time.sleep(POLLING_SECONDS)
    if process.returncode:
        sys.exit(f"this failed: {' '.join(map(str, command))[:300]}")
    return time.perf_counter() - start, peak


def _export_seconds(command: list[Any]) -> float:
    shutil.rmtree(SCRATCH, ignore_errors=True)
    return watch([*command, SCRATCH])[0]


def _seconds_to_output(command: list[Any], outputs: set[bytes]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        outputs.add((first + process.stdout.read()).strip())
    if process.returncode or len(outputs) > 1:
        sys.exit(f"a system failed, or their first tokens differ: {outputs}")
    return seconds


def _in_turns(name: str, timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {each: [] for each in timers}
    for number in range(rounds):
        for each in list(timers)[:: -1 if number % 2 else 1]:
            seconds[each].append(timers[each]())
    print(f"{name:36}{'seconds':>9}{'ratio':>8}  quartiles of the rounds' ratios")
    for each, own in seconds.items():
        print(f"  {each:34}{statistics.median(own):9.2f}{ratio_of(own, [*seconds.values()][-1])}")
    return {name: seconds}


def exporting(arguments: Namespace) -> dict[str, Any]:
    model = arguments.model or SMALL
    commands = {"kvpass": [KVPASS, "export", folder_of(model), "-o"], "OpenVINO": openvino_export(model)}
    timers = {name: partial(_export_seconds, command) for name, command in commands.items()}
    return _in_turns("cold export", timers, arguments.rounds)


def first_token(arguments: Namespace) -> dict[str, Any]:
    model, threads, outputs = arguments.model or SMALL, str(arguments.threads), set()
    commands = {
        "kvpass": [
            KVPASS,
            "generate",
            artifact(model),
            "--threads",
            threads,
            "--max-tokens",
            "1",
            "--prompt",
        ],
        "llama.cpp F16": [peers_python(), "-c", LLAMA_CPP, gguf(model), threads],
    }
    timers = {
        name: partial(_seconds_to_output, [*each, MIXED[1]], outputs) for name, each in commands.items()
    }
    for timer in timers.values():  # so that the files are in memory
        timer()
    return _in_turns("from start to first token", timers, arguments.rounds)


def memory(arguments: Namespace) -> dict[str, Any]:
    shutil.rmtree(SCRATCH, ignore_errors=True)
    _, exporting_peak = watch([KVPASS, "export", folder_of(arguments.model or LARGE), "-o", SCRATCH])
    manifest = json.loads((SCRATCH / "manifest.json").read_text())
    held = manifest["files"]["model.irpa"] + manifest["plan"]["devices"][0]["cache_bytes"]
    prompt = map(str, random_ids(manifest["interface"]["context"] - 4))
    options = ["--threads", str(arguments.threads), "--max-tokens", "4", "--prompt-ids", *prompt]
    _, peak = watch([KVPASS, "generate", SCRATCH, *options], "VmHWM")
    found = {
        "exporting, less mapped files": exporting_peak,
        "a full context, less weights and cache": peak - held,
    }
    for name, size in found.items():
        print(f"{name:42}{size / 1e6:7.0f} MB")
    return found
