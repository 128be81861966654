"""With random weights: how time grows with a wide model's layers and tokens, and an export's with devices."""

import os
import shutil
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from loss import mean_kl
from processes import KVPASS, watch
from rounds import random_ids, ratio_of
from systems import WORK
from untrained import wide

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.bench.timing import prefill_operations, step_bytes

LAYERS, DEVICES, CONTEXT, STEPS = 8, 8, 8192, 8
VOCABULARY = 128256  # Llama 3's
LARGEST_KL = 1e-4  # that of an f16 cache

FEW_LAYERS, MANY_LAYERS = 2, 14
HEADS = ((16, 8), (9, 3))  # of queries and of keys: the first divide among the devices, and the second do not
PLACEMENTS: dict[str, dict[str, Any]] = {
    "one device": {},
    f"{DEVICES} devices": {"devices": DEVICES},
    f"{DEVICES} ranks": {"devices": DEVICES, "distributed": True},
}


def _export(layers: int, devices: int) -> tuple[Path, float]:
    folder = WORK / f"wide-{devices}"
    shutil.rmtree(folder, ignore_errors=True)
    options = ["--devices", str(devices), "--context", str(CONTEXT), "-o", folder]
    model = wide("llama-3-8b-widths", WORK, num_hidden_layers=layers, vocab_size=VOCABULARY)
    seconds, _ = watch([KVPASS, "export", model, *options])
    print(f"export of {layers} layers for {devices} devices: {seconds:.0f} s", flush=True)
    return folder, seconds


def _logits(folder: Path, threads: int) -> np.ndarray:
    ids = random_ids(40)
    with kvpass.load(folder, threads=threads) as model, model.new_sequence() as sequence:
        return np.vstack(
            [sequence.extend(ids[:36], all_logits=True), *(sequence.extend([each]) for each in ids[36:])]
        )


def _by_length(folder: Path, threads: int) -> dict[int, dict[str, float]]:
    """If time grows only as the work does, the rates of arithmetic and of reading stay level."""
    manifest, ids, found, seconds = read_manifest(folder), random_ids(CONTEXT), {}, 0.0
    print(f"{'tokens':>8}{'prefill, s':>12}{'GFLOP/s':>9}{'step, ms':>10}{'GB/s':>7}")
    with kvpass.load(folder, threads=threads) as model, model.new_sequence() as sequence:
        for length in (512, 2048, 4096, CONTEXT - STEPS):
            start = time.perf_counter()
            sequence.extend(ids[len(sequence) : length])
            seconds += (middle := time.perf_counter()) - start
            for token in ids[length : length + STEPS]:
                sequence.extend([token])
            step = (time.perf_counter() - middle) / STEPS
            sequence.truncate(length)
            arithmetic, reading = (
                prefill_operations(manifest, length) / seconds,
                step_bytes(manifest, length) / step,
            )
            print(f"{length:8}{seconds:12.1f}{arithmetic / 1e9:9.0f}{step * 1e3:10.1f}{reading / 1e9:7.1f}")
            found[length] = {"prefill seconds": seconds, "step seconds": step}
    return found


def at_scale(arguments: Namespace) -> dict[str, Any]:
    exports = {(layers, 1): _export(layers, 1) for layers in (LAYERS // 4, LAYERS // 2, LAYERS)}
    exports[LAYERS, DEVICES] = _export(LAYERS, DEVICES)
    one, many = (_logits(exports[LAYERS, devices][0], arguments.threads) for devices in (1, DEVICES))
    kl, error = mean_kl(one, many), float(np.abs(one - many).max())
    print(f"{DEVICES} devices against 1: mean KL {kl:.1e}, largest logit error {error:.1e}")
    if not kl <= LARGEST_KL:
        sys.exit("they disagree")
    seconds = {f"{layers} layers, {devices} devices": each[1] for (layers, devices), each in exports.items()}
    return {"export": seconds, "mean KL": kl, "tokens": _by_length(exports[LAYERS, 1][0], arguments.threads)}


def _cpu_seconds_to_export(heads: tuple[int, int], layers: int, options: dict[str, Any]) -> float:
    """Of this process and the compilers that it starts. The model is tiny, so its weights cost nothing."""
    model = wide(
        "llama-3-8b-widths",
        WORK,
        num_hidden_layers=layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        head_dim=16,
        hidden_size=16 * heads[0],
        intermediate_size=512,
        vocab_size=1024,
        max_position_embeddings=128,
    )
    shutil.rmtree(folder := WORK / "tiny", ignore_errors=True)
    start = sum(os.times()[:4])
    kvpass.export_model(model, folder, **options)
    return sum(os.times()[:4]) - start


def _cost_of_a_layer(heads: tuple[int, int], options: dict[str, Any]) -> float:
    few, many = (_cpu_seconds_to_export(heads, layers, options) for layers in (FEW_LAYERS, MANY_LAYERS))
    return (many - few) / (MANY_LAYERS - FEW_LAYERS)


def export_scaling(arguments: Namespace) -> dict[str, Any]:
    _cpu_seconds_to_export(HEADS[0], FEW_LAYERS, {})  # the first export also imports torch and the compiler
    found = {}
    for heads in HEADS:
        costs: dict[str, list[float]] = {name: [] for name in PLACEMENTS}
        for _ in range(arguments.rounds):
            for name, options in PLACEMENTS.items():
                costs[name].append(_cost_of_a_layer(heads, options))
        found[title := f"{heads[0]}/{heads[1]} heads"] = costs
        print(f"{title:20}{'CPU-s a layer':>14}{'ratio':>8}  quartiles of the rounds' ratios")
        for name, own in costs.items():
            print(
                f"  {name:18}{statistics.median(own):14.2f}{ratio_of(own, costs['one device'])}", flush=True
            )
    return found
