"""The `limits` suite: kvpass alone, against what the machine allows, and where a prefill's time goes."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from jobs import Job
from limits import Limits
from results import LIMIT, OWN, Results, ratios, row_name
from rounds import random_ids
from systems import artifact, weight_options

import kvpass
from kvpass.bench.profile import shares_by_kernel
from kvpass.runtime.model import Model

_PREFILL, _DEPTHS = 512, (64, 2048)


def against_limits(arguments: Namespace) -> Results:
    folder = Path(artifact(arguments.model, **weight_options(arguments.weights)))
    if arguments.prepare:
        return {}
    limits, rates = Limits(arguments.model, folder, arguments.threads), {}
    print(row_name(arguments.model, arguments.weights))
    with kvpass.load(folder, threads=arguments.threads) as model:
        manifest = model.manifest
        for job in (Job(_PREFILL), *(Job(depth, arguments.steps) for depth in _DEPTHS)):
            own, ceilings = [], [limits.ceiling(job)]
            for rate in _rounds(model, job, arguments.rounds):
                own.append(rate)
                ceilings.append(limits.ceiling(job))
            rates[job.name] = {OWN: own, LIMIT: list(map(statistics.mean, pairwise(ceilings)))}
            low, share, high = ratios(own, rates[job.name][LIMIT])
            shown = f"{share:.0%} of the limit ({low:.0%} to {high:.0%})"
            print(f"  {job.name:24}{statistics.median(own):8.1f} tokens/s, {shown}")
    shares = shares_by_kernel(
        folder, manifest, range(min(_PREFILL, manifest.fixed_chunk_tokens)), arguments.threads
    )
    for kernel, share in shares.items():
        print(f"  {kernel:24}{share:8.1%} of a prefill")
    return {"product": limits.product, "rates": rates, "shares of a prefill": shares}


def _rounds(model: Model, job: Job, rounds: int) -> Iterator[float]:
    """Tokens a second, after one round to warm up."""
    ids = random_ids(job.tokens + job.steps)
    with model.new_sequence() as sequence:
        sequence.extend(ids[: job.tokens])
        for number in range(rounds + 1):
            sequence.truncate(job.tokens if job.steps else 0)
            if job.steps:
                sequence.extend(ids[:1])  # which runs again what a recurrent layer has lost
            start = time.perf_counter()
            for run in [[token] for token in ids[job.tokens :]] or [ids]:
                sequence.extend(run)
            if number:
                yield (job.steps or job.tokens) / (time.perf_counter() - start)
