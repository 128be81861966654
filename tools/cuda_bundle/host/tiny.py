"""Holds each tiny model to transformers' logits, through a prefill, chunks and decoding."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from card import Card
from records import ARTIFACTS, record

import kvpass
from kvpass.artifact.reference import read_reference
from kvpass.bench.comparison import check_greedy_tokens, compare_phases, judge

_LOGIT_BOUND = 1e-4  # with an f32 cache


def matches(folder: Path) -> bool:
    with kvpass.load(folder) as model:
        reference = read_reference(folder, model.manifest)
        phases = compare_phases(model, reference.ids, reference.logits)
        verdict = judge(phases, model.manifest, _LOGIT_BOUND)
        holds = verdict.logits_match and check_greedy_tokens(model, reference.ids).holds
    errors = {f"{phase}'s error": each.largest_error for phase, each in phases.items()}
    record("tiny", folder.name, matches=holds, bound=verdict.bound, **errors)
    return holds


def reported(folder: Path) -> bool:
    try:
        return matches(folder)
    except kvpass.KVPassError as error:
        record("tiny", folder.name, matches=False, error=str(error))
        return False


if __name__ == "__main__":
    record("card", "card", **Card().description)
    # A process each, as a kernel's fault ends its context. Several at once, as the driver compiles slowly.
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), 5)
    with ProcessPoolExecutor(workers, max_tasks_per_child=1) as processes:
        verdicts = list(processes.map(reported, sorted((ARTIFACTS / "tiny").iterdir())))
    sys.exit(not all(verdicts))
