"""Finds the peers' best settings for each job, and times kvpass against those in alternating rounds."""

import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from engines import Engines
from jobs import Job
from limits import Limits
from peers import Setting
from results import LIMIT, OWN
from rounds import Rates, agrees
from systems import SystemFailedError

TRIAL_ERROR = 1.1  # how much faster a setting may be than its trial showed
NEAR = 0.95  # the runner-up stays in the rounds if it has this much of the best rate


class Contest:
    def __init__(self, engines: Engines, settings: list[Setting], limits: Limits) -> None:
        self._engines, self._limits = engines, limits
        self._settings = {each.name: each for each in settings}
        self._trial: dict[Job, dict[str, float]] = {}
        self.failures: dict[str, str] = {}

    def credit(self, name: str, job: Job) -> float:
        return self._limits.credit(self._settings[name].kind, job)

    def check(self, name: str, largest_kl: float) -> None:
        own, output = self._engines.output(OWN), self._engines.output(name)
        if own is not None and output is not None and not agrees(own, output, largest_kl):
            raise SystemFailedError(f"{name} and {OWN} disagree, so their times cannot be compared")

    def trial(self, jobs: list[Job], largest_kl: float) -> dict[Job, dict[str, float]]:
        """Every setting does a short prefill and a few decode steps."""
        self._trial = {job: {} for job in jobs}
        print(f"{'trial, tokens/s':52}" + "".join(f"{job.name:>21}" for job in jobs), flush=True)
        for name in self._settings:
            with self._unless_it_fails(name):
                self.check(name, largest_kl)
                rates = self._engines.time(name, jobs)
                print(f"  {name:50}" + "".join(f"{rates[job]:21.1f}" for job in jobs), flush=True)
                for job in jobs:
                    self._trial[job][name] = rates[job]
            self._keep(self._trial)
        return self._trial

    def first_round(self, jobs: list[Job]) -> dict[Job, dict[str, float]]:
        """kvpass, then the settings from the trial's best down.

        A longer context slows an engine down, so one whose trial is below a rate already found is left out.
        """
        own = self._time_own(jobs)
        found: dict[Job, dict[str, float]] = {job: {} for job in jobs}
        promises = {job: self._promises(job) for job in jobs}

        def standing(name: str) -> float:
            return max(each.get(name, 0) / max(each.values()) for each in promises.values())

        def bar(job: Job) -> float:
            """At most the trial's best, as a shared host may have become faster since."""
            best = max(self._credited(job, found[job]).values(), default=0)
            return min(best, max(promises[job].values()))

        for name in sorted(self._settings, key=standing, reverse=True):
            if wanted := [job for job in jobs if promises[job].get(name, 0) * TRIAL_ERROR > bar(job)]:
                with self._unless_it_fails(name):
                    for job, rate in self._engines.time(name, wanted).items():
                        found[job][name] = rate
                self._keep(found)
        if not all(found.values()):
            raise SystemFailedError("no peer could be timed")
        return {job: own[job] | found[job] for job in jobs}

    def finalists(self, job: Job, rates: dict[str, float]) -> list[str]:
        credited = self._credited(job, rates)
        leaders = sorted(credited, key=credited.__getitem__, reverse=True)[:2]
        return [name for name in leaders if credited[name] >= NEAR * credited[leaders[0]]]

    def rounds(self, finalists: dict[Job, list[str]], numbers: range) -> dict[Job, Rates]:
        rates: dict[Job, Rates] = {
            job: {name: [] for name in (OWN, LIMIT, *each)} for job, each in finalists.items()
        }
        names = list(dict.fromkeys([OWN, *(name for each in finalists.values() for name in each)]))
        self._engines.keep(names)
        for number in numbers:
            for name in names[:: -1 if number % 2 else 1]:
                if name == OWN:
                    found = self._time_own(list(finalists))
                else:
                    jobs = [job for job, each in finalists.items() if name in each]
                    found = {job: {name: rate} for job, rate in self._engines.time(name, jobs).items()}
                for job, each in found.items():
                    for key, rate in each.items():
                        rates[job][key].append(rate)
        return rates

    def _time_own(self, jobs: list[Job]) -> dict[Job, dict[str, float]]:
        found = {}
        for job in jobs:
            before, rate = self._limits.ceiling(job), self._engines.time(OWN, [job])[job]
            found[job] = {OWN: rate, LIMIT: statistics.mean([before, self._limits.ceiling(job)])}
        return found

    def _credited(self, job: Job, rates: dict[str, float]) -> dict[str, float]:
        return {name: rate * self.credit(name, job) for name, rate in rates.items() if name in self._settings}

    def _promises(self, job: Job) -> dict[str, float]:
        """The trial's rates for this kind of work, with the best format for each engine and options.

        Attention's cost depends on the options, which a short trial cannot rank, and not on the format.
        """
        tried = next(each for each in self._trial if bool(each.steps) == bool(job.steps))
        credited = self._credited(tried, self._trial[tried])
        if not credited:
            raise SystemFailedError("no peer could be timed")
        rising = (self._settings[name] for name in sorted(credited, key=credited.__getitem__))
        return {name: credited[name] for name in {(s.engine, s.options): s.name for s in rising}.values()}

    def _keep(self, rates: dict[Job, dict[str, float]]) -> None:
        self._engines.keep(
            [OWN, *(name for job, each in rates.items() for name in self.finalists(job, each))]
        )

    @contextmanager
    def _unless_it_fails(self, name: str) -> Iterator[None]:
        try:
            yield
        except SystemFailedError as error:
            self.failures[name] = str(error)
            print(f"  {name} FAILED: {error}", file=sys.stderr)
