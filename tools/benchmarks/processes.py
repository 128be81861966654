"""The suites that watch whole commands: their time from the start, and their memory.

With --release, the other system is that kvpass.
"""

import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from conversions import gguf, openvino_export, peers_python
from peers import GGUF_FORMATS
from prompts import MIXED
from results import OWN, RELEASE, Results
from rounds import random_ids, ratio_of
from safetensors import safe_open
from systems import WORK, artifact, export_flags, folder_of, released, weight_options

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
    seconds, _ = watch([*command, SCRATCH])
    shutil.rmtree(SCRATCH)
    return seconds


def _seconds_to_output(command: list[Any], outputs: set[bytes]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        outputs.add((first + process.stdout.read()).strip())
    if process.returncode or len(outputs) > 1:
        sys.exit(f"a system failed, or their first tokens differ: {outputs}")
    return seconds


def _in_turns(
    name: str, timers: Mapping[str, Callable[[], float]], rounds: int, unit: str = "seconds"
) -> Results:
    found: dict[str, list[float]] = {each: [] for each in timers}
    for number in range(rounds):
        for each in list(timers)[:: -1 if number % 2 else 1]:
            found[each].append(timers[each]())
    print(f"{name:36}{unit:>9}{'ratio':>8}  quartiles of the rounds' ratios")
    for each, own in found.items():
        print(f"  {each:34}{statistics.median(own):9.2f}{ratio_of(own, [*found.values()][-1])}")
    return {name: found}


def _programs(arguments: Namespace) -> dict[str, Path]:
    return {OWN: KVPASS} | ({RELEASE: arguments.release / "bin" / "kvpass"} if arguments.release else {})


def _export_command(program: Path, model: str, weights: str) -> list[Any]:
    return [program, "export", folder_of(model), *export_flags(weight_options(weights)), "-o"]


def exporting(arguments: Namespace) -> Results:
    model, weights = arguments.model, arguments.weights
    commands = {name: _export_command(each, model, weights) for name, each in _programs(arguments).items()}
    if not arguments.release:
        commands["OpenVINO"] = openvino_export(model, weights.replace("bf16", "fp16"))
    timers = {name: partial(_export_seconds, command) for name, command in commands.items()}
    return _in_turns("cold export", timers, arguments.rounds)


def _weight_count(model: str) -> int:
    count = 0
    for path in folder_of(model).glob("*.safetensors"):
        with safe_open(path, "np") as file:
            count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return count


def quantising(arguments: Namespace) -> Results:
    """Over a whole cold export, so that packing and writing count. Tracing and compiling do too."""
    model, weights = arguments.model, arguments.weights
    if not (millions := _weight_count(model) / 1e6):
        sys.exit(f"{model} has no safetensors files to count the weights of")

    def rate(program: Path) -> float:
        return millions / _export_seconds(_export_command(program, model, weights))

    timers = {name: partial(rate, program) for name, program in _programs(arguments).items()}
    return _in_turns("a quantising export", timers, arguments.rounds, "million/s")


def first_token(arguments: Namespace) -> Results:
    model, threads, options = arguments.model, str(arguments.threads), weight_options(arguments.weights)
    flags = ["--threads", threads, "--max-tokens", "1", "--prompt"]
    commands = {OWN: [KVPASS, "generate", artifact(model, **options), *flags]}
    if arguments.release:
        folder = released(arguments.release, model, arguments.threads, **options).settings["path"]
        commands[RELEASE] = [_programs(arguments)[RELEASE], "generate", folder, *flags]
    else:
        kind = GGUF_FORMATS[arguments.weights][0]
        commands[f"llama.cpp {kind}"] = [peers_python(), "-c", LLAMA_CPP, gguf(model, kind), threads]
    if arguments.prepare:
        return {}
    outputs: set[bytes] = set()  # quantised models may each start with another token
    timers = {
        name: partial(_seconds_to_output, [*each, MIXED[1]], set() if options else outputs)
        for name, each in commands.items()
    }
    for timer in timers.values():  # so that the files are in memory
        timer()
    return _in_turns("from start to first token", timers, arguments.rounds)


def _peaks(program: Path, arguments: Namespace) -> dict[str, int]:
    shutil.rmtree(SCRATCH, ignore_errors=True)
    _, exporting_peak = watch([*_export_command(program, arguments.model, arguments.weights), SCRATCH])
    manifest = json.loads((SCRATCH / "manifest.json").read_text())
    held = manifest["files"]["model.irpa"] + manifest["plan"]["devices"][0]["cache_bytes"]
    prompt = map(str, random_ids(manifest["interface"]["context"] - 4))
    options = ["--threads", str(arguments.threads), "--max-tokens", "4", "--prompt-ids", *prompt]
    _, peak = watch([program, "generate", SCRATCH, *options], "VmHWM")
    return {
        "memory in exporting, less mapped files": exporting_peak,
        "memory at a full context": peak,
        "the same, less weights and cache": peak - held,
    }


def memory(arguments: Namespace) -> Results:
    found = {name: _peaks(program, arguments) for name, program in _programs(arguments).items()}
    print(f"{'MB':42}" + "".join(f"{name:>13}" for name in found))
    for what in found[OWN]:
        print(f"{what:42}" + "".join(f"{peaks[what] / 1e6:13.0f}" for peaks in found.values()))
    return found
