"""Runs the kernels of lib/cuda on the stand-in driver, at the limits of the smallest card that has them."""

import re
from collections import Counter

from kvpass.targets.cuda.ptx import module_text
from support import simulated_cuda

PROJECTIONS = ("project_row", "project_batch", "project_tile")
DECODING = {"write_cache", "attend_split"}


def run(launch, buffers, tokens, **settings):
    buffers = {name: each for name, each in buffers.items() if each is not None}
    text, grid = module_text({"kernel": launch}, list(buffers)), [each.blocks(tokens) for each in launch.grid]
    settings = {"arch": "sm_86", "ptx": 8.0, "shared": launch.shared_bytes} | settings
    simulated_cuda.launch(text, "kernel", grid, launch.threads, *buffers.values(), tokens, **settings)


def chosen(launches, tokens):
    return next(launch for most, launch in launches if most is None or tokens <= most)


def projections(*formats):
    packers = {"pack_inputs_bf16" if each == "bf16" else "pack_inputs_f16" for each in formats}
    return packers | {f"{kernel}_{each}" for kernel in PROJECTIONS for each in formats}


def kernels_in(log):
    """Ours by their functions in lib/cuda, and the portable ones by what they are."""
    names = [fields["name"] for word, fields in simulated_cuda.read_log(log) if word == "kernel"]
    portable = r"(linear|expert_linear|embedding|write_cache|attend)_\d+(_\d+x\d+)?"
    own = [found[1] for name in names if (found := re.fullmatch(r".*_by_(\w+)_\d", name))]
    return Counter(
        own + [f"portable {found[1]}" for name in names if (found := re.fullmatch(portable, name))]
    )
