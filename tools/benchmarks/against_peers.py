"""The `peers` suite: one row of the table, for a model and a type of weights."""

import statistics
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from contest import Contest
from engines import Engines
from jobs import Job
from limits import Limits
from peers import settings_of
from results import LIMIT, OWN, Results, read, row_name
from rounds import Rates, largest_kl_for, ratio_of
from systems import SystemFailedError, exported, weight_options

# For each thread.
SLOW_PREFILL = 2e11  # operations: a few seconds, which need no warming up
TRIAL_PREFILL = 8e10  # operations: about a second
TRIAL_DECODING = 8e9  # bytes: about half a second


def _jobs(limits: Limits, weights: str, threads: int, steps: int) -> tuple[list[Job], list[list[Job]]]:
    """The trial's, and the pairs that an engine does in one turn. The second pair shares its prompt."""

    def prefill(tokens: int) -> Job:
        return Job(tokens, is_slow=limits.operations(tokens) > SLOW_PREFILL * threads)

    budget = TRIAL_PREFILL * threads * (1 if weights == "bf16" else 2)  # quantised prefills are faster
    length = next((each for each in (512, 256) if limits.operations(each) < budget), 128)
    few = min(max(round(TRIAL_DECODING * threads / limits.step_bytes(0)), 6), 64)
    pairs = [[prefill(512), Job(64, steps)], [prefill(2048), Job(2048, steps)]]
    return [prefill(length), Job(16, few)], pairs


def _report(job: Job, rates: Rates, credits: dict[str, float]) -> None:
    print(f"{job.name:52}{'tokens/s':>9}  ours over that, and the quartiles of the rounds' ratios")
    print(f"  {OWN:50}{statistics.median(rates[OWN]):9.1f}")
    for name in sorted(credits, key=lambda name: -statistics.median(rates[name]) * credits[name]):
        print(f"  {name:50}{statistics.median(rates[name]):9.1f}{ratio_of(rates[OWN], rates[name])}")
        if credits[name] != 1:
            credited = [each * credits[name] for each in rates[name]]
            label = f"for equal work: it does {credits[name]:.2f} times ours"
            print(f"    {label:48}{statistics.median(credited):9.1f}{ratio_of(rates[OWN], credited)}")
    print(
        f"  {LIMIT:50}{statistics.median(rates[LIMIT]):9.1f}{ratio_of(rates[OWN], rates[LIMIT])}", flush=True
    )


def _earlier_row(arguments: Namespace, names: set[str]) -> Results:
    rows = read(arguments.json).get("peers", {}) if arguments.json.exists() else {}
    row = rows.get(name := row_name(arguments.model, arguments.weights))
    if not row or not all(set(each) <= names for each in row["credit"].values()):
        sys.exit(f"--same-peers needs an earlier run of {name} in the file, with the same peers")
    return row


def against_peers(arguments: Namespace) -> Results:
    model, threads, weights = arguments.model, arguments.threads, arguments.weights
    settings, systems, failures = [], [], {}
    for setting in settings_of(model, arguments):
        try:
            systems.append(setting.system(threads))
            settings.append(setting)
        except SystemFailedError as error:
            failures[setting.name] = str(error).strip().splitlines()[-1]
            print(f"{setting.name} FAILED: {error}", file=sys.stderr)
    own = exported(OWN, model, threads, **weight_options(weights))
    if arguments.prepare:
        return {}

    earlier = _earlier_row(arguments, {each.name for each in settings}) if arguments.same_peers else None
    largest_kl = largest_kl_for(weights)
    limits = Limits(model, Path(own.settings["path"]), threads)
    bandwidth, peak = (
        statistics.median(f() for _ in range(5)) for f in (limits.bandwidth, limits.peak_arithmetic)
    )
    print(
        f"{row_name(model, weights)}: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} Gop/s in {limits.product}"
    )
    trial, pairs = _jobs(limits, weights, threads, arguments.steps)
    row: Results = {"product": limits.product, "steps": arguments.steps, "rates": {}, "credit": {}}
    with closing(Engines([own, *systems])) as engines:
        contest = Contest(engines, settings, limits)
        engines.output(OWN)  # so that its failure is not taken for a peer's
        if earlier:
            row |= {key: earlier[key] for key in ("trial", "first round")}
            for name in set().union(*earlier["credit"].values()):
                contest.check(name, largest_kl)
        else:
            tried = contest.trial(trial, largest_kl)
            row |= {"trial": {job.name: each for job, each in tried.items()}, "first round": {}}
        for jobs in pairs:
            if earlier:
                finalists = {job: list(earlier["credit"][job.name]) for job in jobs}
                rates = contest.rounds(finalists, range(arguments.rounds))
            else:
                first = contest.first_round(jobs)
                row["first round"] |= {job.name: each for job, each in first.items()}
                finalists = {job: contest.finalists(job, first[job]) for job in jobs}
                rates = {
                    job: {name: [first[job][name], *each] for name, each in later.items()}
                    for job, later in contest.rounds(finalists, range(1, arguments.rounds)).items()
                }
            for job in jobs:
                credits = {name: contest.credit(name, job) for name in finalists[job]}
                row["rates"][job.name], row["credit"][job.name] = rates[job], credits
                _report(job, rates[job], credits)
    row["failed"] = (earlier["failed"] if earlier else {}) | failures | contest.failures
    if row["failed"]:
        print(f"not timed, as they failed: {'; '.join(row['failed'])}")
    return row
