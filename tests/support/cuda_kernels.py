"""Runs the kernels of lib/cuda on the stand-in driver, at the limits of the smallest card that has them."""

from kvpass.targets.cuda.ptx import module_text
from support import simulated_cuda


def run(launch, buffers, tokens, **settings):
    buffers = {name: each for name, each in buffers.items() if each is not None}
    text, grid = module_text({"kernel": launch}, list(buffers)), [each.blocks(tokens) for each in launch.grid]
    settings = {"arch": "sm_86", "ptx": 8.0, "shared": launch.shared_bytes} | settings
    simulated_cuda.launch(text, "kernel", grid, launch.threads, *buffers.values(), tokens, **settings)


def chosen(launches, tokens):
    return next(launch for most, launch in launches if most is None or tokens <= most)
