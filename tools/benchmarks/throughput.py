"""The suites that count tokens a second."""

import subprocess
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from loss import mean_kl, reference_for
from prompts import MIXED, REWRITE
from rounds import DECODED_TOKENS, Workload, decode, generation, measure, prefill, start
from systems import (
    LARGE,
    MEDIUM,
    PEER_SYSTEMS,
    SMALL,
    WORK,
    System,
    artifact,
    exported,
    folder_of,
    llama_cpp,
    variant,
)
from untrained import untrained

from kvpass.artifact.manifest import read_manifest
from kvpass.bench.machine import Machine
from kvpass.bench.timing import prefill_operations, step_bytes

LARGEST_QUANTISED_KL = 1.0

Results = dict[str, Any]


def with_ceilings(system: System) -> list[Workload]:
    """Arithmetic limits a prefill, and memory a decode step."""
    manifest = read_manifest(Path(system.settings["path"]))
    machine = Machine(manifest.target.arch, system.settings["threads"])

    def prefill_of(tokens: int) -> Workload:
        each = prefill_operations(manifest, tokens) / tokens
        return replace(prefill(tokens), ceiling=lambda: machine.peak_arithmetic() / each)

    def decode_at(depth: int) -> Workload:
        each = step_bytes(manifest, depth + DECODED_TOKENS // 2)
        return replace(decode(depth), ceiling=lambda: machine.bandwidth() / each)

    bandwidth, arithmetic = (
        np.median([(machine.bandwidth(), machine.peak_arithmetic()) for _ in range(9)], 0) / 1e9
    )
    print(f"the machine: {bandwidth:.1f} GB/s, {arithmetic:.0f} GFLOP/s")
    return [decode_at(64), decode_at(2048), prefill_of(512), prefill_of(2048)]


def against_peers(arguments: Namespace) -> Results:
    model, threads = arguments.model or SMALL, arguments.threads
    own = exported("kvpass", model, threads)
    peers = [system for name in arguments.peers for system in PEER_SYSTEMS[name](model, threads)]
    return measure([own, *peers], with_ceilings(own), arguments.rounds)


def measure_loss(systems: list[System], model: str) -> Results:
    texts, reference = reference_for(folder_of(model), WORK / f"{Path(model).name}-reference.npz")
    print(f"{f'against f32, on {len(reference)} tokens':36}{'mean KL':>9}{'file, MB':>10}")
    losses, sizes = {}, {}
    for system in systems:
        path, scratch, logits = Path(system.settings["path"]), WORK / "logits.npy", []
        with ExitStack() as stack:
            ask = start(stack, system)
            for text in texts:
                ask(do="score", ids=text, file=str(scratch))
                logits.append(np.load(scratch))
        files = [path] if path.is_file() else path.iterdir()  # both hold a tokenizer
        sizes[system.name] = sum(each.stat().st_size for each in files)
        losses[system.name] = mean_kl(reference, np.concatenate(logits))
        print(f"  {system.name:34}{losses[system.name]:9.2e}{sizes[system.name] / 1e6:10.1f}")
    return {"mean KL": losses, "bytes": sizes}


def quantised(weights: str, kind: str, arguments: Namespace) -> Results:
    model, threads = arguments.model or SMALL, arguments.threads
    systems = [
        exported(f"kvpass {weights}", model, threads, weights=weights),
        *llama_cpp(model, threads, kind),
    ]
    workloads = [replace(each, largest_kl=LARGEST_QUANTISED_KL) for each in (prefill(512), decode(64))]
    return measure_loss(systems[:2], model) | measure(systems, workloads, arguments.rounds)


def with_an_int8_cache(arguments: Namespace) -> Results:
    model, threads = arguments.model or SMALL, arguments.threads
    systems = [
        exported("int8 cache", model, threads, kv_dtype="int8"),
        exported("f16 cache", model, threads, is_baseline=True),
    ]
    caches = {
        each.name: read_manifest(Path(each.settings["path"])).plan["devices"][0]["cache_bytes"]
        for each in systems
    }
    print(f"the int8 cache takes {caches['int8 cache'] / caches['f16 cache']:.1%} of the f16 one's bytes")
    losses = measure_loss(systems, model) | {"cache bytes": caches}
    return losses | measure(systems, [prefill(512), decode(2048)], arguments.rounds)


def against_a_release(arguments: Namespace) -> Results:
    model, threads, programs = arguments.model or SMALL, arguments.threads, arguments.release / "bin"
    folder = WORK / "release"
    subprocess.run(
        [programs / "kvpass", "export", model, "-o", folder], check=True, stdout=subprocess.DEVNULL
    )
    settings = {"path": str(folder), "threads": threads}
    systems = [
        exported("kvpass", model, threads),
        System("the release", "kvpass", settings, programs / "python", True),
    ]
    return measure(systems, [decode(64), decode(2048), prefill(512), prefill(2048)], arguments.rounds)


def against_context(arguments: Namespace) -> Results:
    model, threads = arguments.model or SMALL, arguments.threads
    large = exported("--context 8192", model, threads, context=8192)
    return measure(
        [large, exported("--context 256", model, threads, is_baseline=True, context=256)],
        [decode(16)],
        arguments.rounds,
    )


def against_one_device(arguments: Namespace) -> Results:
    model, devices = arguments.model or MEDIUM, arguments.threads
    systems = [
        exported(f"{devices} one-thread devices", model, devices, devices=devices),
        exported("1 one-thread device", model, 1, is_baseline=True),
        exported(f"1 device with {devices} threads", model, devices),
    ]
    return measure(systems, [prefill(512), decode(64)], arguments.rounds)


def checking_drafts(arguments: Namespace) -> Results:
    one = exported("1 token a call", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return measure(
        [variant(one, "5 tokens a call", per_call=5), one], [decode(64, steps=10)], arguments.rounds
    )


def with_a_draft(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return measure(
        [variant(alone, "--draft", draft=artifact(SMALL)), alone],
        [generation("mixed prompts", MIXED, 64)],
        arguments.rounds,
    )


def with_a_useless_draft(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model or MEDIUM, arguments.threads, is_baseline=True)
    useless = variant(alone, "--draft of random weights", draft=artifact(str(untrained(SMALL, WORK))))
    return measure([useless, alone], [generation("a story", MIXED[3:4], 128)], arguments.rounds)


def with_prompt_lookup(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model or LARGE, arguments.threads, is_baseline=True)
    return measure(
        [variant(alone, "--prompt-lookup", prompt_lookup=True), alone],
        [generation("rewrite", [REWRITE], 256)],
        arguments.rounds,
    )


def several_sequences(arguments: Namespace) -> Results:
    options = {"is_baseline": True, "max_sequences": 8, "context": 1024}
    one = exported("1 sequence", arguments.model or MEDIUM, arguments.threads, **options)
    return measure([variant(one, "8 sequences", sequences=8), one], [decode(64)], arguments.rounds)
