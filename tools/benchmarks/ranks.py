"""Two ranks on this host, against one process."""

import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from results import Results
from rounds import decode, largest_kl_for, measure, prefill
from systems import WORK, System, SystemFailedError, exported, variant, weight_options
from untrained import WIDE_MODELS, wide

MPIEXEC = (
    str(Path(sys.executable).with_name("mpiexec")),
    "-launcher",
    "fork",
    "-hosts",
    "localhost",
    "-n",
    "2",
)
# A prompt skips most of the last layer. So stages of 2 and 3 layers are about as even as 16 and 16.
LAYERS, LAYER_SHARES = 5, "2,3"
# Every rank runs the exit handlers, though only the first returns from `load`.
PRINT_PEAK = """
import atexit, os, re, sys, kvpass
atexit.register(lambda: os.write(1, re.search(rb"VmHWM:(.*)kB", open("/proc/self/status", "rb").read())[1]))
with kvpass.load(sys.argv[1], threads=int(sys.argv[2])) as model:
    list(model.generate(list(range(100, 612)), max_tokens=4))
"""


def _peak_bytes(system: System) -> list[int]:
    """Each process's resident memory, mapped weights included."""
    arguments = [system.settings["path"], str(system.settings["threads"])]
    done = subprocess.run(
        [*system.launcher, sys.executable, "-c", PRINT_PEAK, *arguments], capture_output=True
    )
    if done.returncode:
        raise SystemFailedError(f"{system.name} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return [1024 * int(each) for each in done.stdout.split()]


def _memory(whole: System, others: list[System]) -> Results:
    peaks = {each.name: _peak_bytes(each) for each in (whole, *others)}
    print(f"{'peak memory of each process':36}{'MB':>9}")
    for name, own in peaks.items():
        for peak in own:
            print(f"  {name:34}{peak / 1e6:9.0f}{peak / peaks[whole.name][0]:8.0%}", flush=True)
    return peaks


def on_two_ranks(arguments: Namespace) -> Results:
    """Each rank has half of --threads."""
    model, options, each = arguments.model, weight_options(arguments.weights), max(arguments.threads // 2, 1)
    stages = options | {"split": "layers", "shares": LAYER_SHARES if model in WIDE_MODELS else "1,1"}
    if model in WIDE_MODELS:
        model = str(wide(model, WORK, num_hidden_layers=LAYERS))

    def ranks(name: str, **placement: Any) -> System:
        return replace(exported(name, model, each, distributed=True, **placement), launcher=MPIEXEC)

    whole = exported("one process", model, 2 * each, is_baseline=True, **options)
    by_heads, by_layers = (
        ranks("two ranks, by heads", devices=2, **options),
        ranks("two ranks, by layers", **stages),
    )
    in_one_module = exported("two devices, by layers", model, 2 * each, **stages)
    one_rank = replace(variant(whole, "one rank's threads", threads=each), is_baseline=True)
    if arguments.prepare:
        return {}
    rounds, largest_kl = arguments.rounds, largest_kl_for(arguments.weights)
    return {
        "by heads": measure([whole, by_heads], [prefill(512), decode(64)], rounds, largest_kl),
        "by layers": measure(
            [one_rank, by_layers, in_one_module], [prefill(2048)], -(-rounds // 3), largest_kl
        ),
        "peak bytes": _memory(whole, [by_heads]),
    }
