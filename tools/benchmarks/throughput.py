"""The suites that count tokens a second."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from loss import mean_kl, reference_for
from peers import llama_cpp
from prompts import MIXED, REWRITE
from results import OWN, Results
from rounds import Workload, decode, generation, largest_kl_for, measure, prefill, start
from systems import (
    SMALL,
    WORK,
    System,
    artifact,
    exported,
    folder_of,
    released,
    variant,
    weight_options,
)
from untrained import untrained

from kvpass.artifact.manifest import read_manifest

BATCH = 16  # sequences, against a release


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


def quantisation_loss(arguments: Namespace) -> Results:
    """With int8 and with int4, unless --weights names one."""
    model, threads, systems = arguments.model, arguments.threads, []
    for weights in ("int8", "int4") if arguments.weights == "bf16" else (arguments.weights,):
        systems.append(exported(f"kvpass {weights}", model, threads, weights=weights))
        systems.append(next(llama_cpp(model, weights)).system(threads))
    return measure_loss(systems, model)


def with_an_int8_cache(arguments: Namespace) -> Results:
    model, threads = arguments.model, arguments.threads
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
    workloads = [decode(64), decode(2048), prefill(512), prefill(2048)]
    return _unless_preparing(_with_the_release(arguments), workloads, arguments)


def batch_against_a_release(arguments: Namespace) -> Results:
    systems = [
        replace(each, settings=each.settings | {"sequences": BATCH})
        for each in _with_the_release(arguments, max_sequences=BATCH, context=1024)
    ]
    workload = replace(decode(64), name=f"{BATCH} sequences decode at depth 64")
    return _unless_preparing(systems, [workload], arguments)


def _with_the_release(arguments: Namespace, **options: Any) -> list[System]:
    model, threads = arguments.model, arguments.threads
    options |= weight_options(arguments.weights)
    return [
        exported(OWN, model, threads, **options),
        released(arguments.release, model, threads, **options),
    ]


def _unless_preparing(systems: list[System], workloads: list[Workload], arguments: Namespace) -> Results:
    if arguments.prepare:
        return {}
    return measure(systems, workloads, arguments.rounds, largest_kl_for(arguments.weights))


def against_context(arguments: Namespace) -> Results:
    model, threads = arguments.model, arguments.threads
    large = exported("--context 8192", model, threads, context=8192)
    return measure(
        [large, exported("--context 256", model, threads, is_baseline=True, context=256)],
        [decode(16)],
        arguments.rounds,
    )


def against_one_device(arguments: Namespace) -> Results:
    model, devices = arguments.model, arguments.threads
    systems = [
        exported(f"{devices} one-thread devices", model, devices, devices=devices),
        exported("1 one-thread device", model, 1, is_baseline=True),
        exported(f"1 device with {devices} threads", model, devices),
    ]
    return measure(systems, [prefill(512), decode(64)], arguments.rounds)


def checking_drafts(arguments: Namespace) -> Results:
    one = exported("1 token a call", arguments.model, arguments.threads, is_baseline=True)
    return measure(
        [variant(one, "5 tokens a call", per_call=5), one], [decode(64, steps=10)], arguments.rounds
    )


def with_a_draft(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model, arguments.threads, is_baseline=True)
    return measure(
        [variant(alone, "--draft", draft=artifact(SMALL)), alone],
        [generation("mixed prompts", MIXED, 64)],
        arguments.rounds,
    )


def with_a_useless_draft(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model, arguments.threads, is_baseline=True)
    useless = variant(alone, "--draft of random weights", draft=artifact(str(untrained(SMALL, WORK))))
    return measure([useless, alone], [generation("a story", MIXED[3:4], 128)], arguments.rounds)


def with_prompt_lookup(arguments: Namespace) -> Results:
    alone = exported("alone", arguments.model, arguments.threads, is_baseline=True)
    return measure(
        [variant(alone, "--prompt-lookup", prompt_lookup=True), alone],
        [generation("rewrite", [REWRITE], 256)],
        arguments.rounds,
    )


def several_sequences(arguments: Namespace) -> Results:
    options: dict[str, Any] = {"is_baseline": True, "max_sequences": 8, "context": 1024}
    one = exported("1 sequence", arguments.model, arguments.threads, **options)
    return measure([variant(one, "8 sequences", sequences=8), one], [decode(64)], arguments.rounds)
