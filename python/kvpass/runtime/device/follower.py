"""A rank other than 0. It has no scheduler: it makes the calls that rank 0 sends it, as JSON."""

import json
import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kvpass.artifact.checksum import checksum_of
from kvpass.artifact.host import default_threads
from kvpass.artifact.manifest import Manifest, reading
from kvpass.artifact.ranks import manifest_of_rank, rank_files
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.channels import card_of, with_channels
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.job import Job
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.device.workers import threads_by_shares


def fingerprint(manifest: Manifest) -> str:
    return manifest.hash + checksum_of(json.dumps(manifest.checksums, sort_keys=True).encode())


class Load(NamedTuple):
    """What rank 0 asks of every rank."""

    path: str | None  # None for the job's first artifact, which each rank has under a name of its own
    fingerprint: str
    sizes: Sequence[Any]
    threads: int | None
    uris: Sequence[str]


class _AbandonedError(KVPassError):
    """Another rank has refused the load."""


def open_rank(job: Job, folder: Path, manifest: Manifest, load: Load, agree: Callable[[], None]) -> Engine:
    """Calls `agree` once nothing is left to refuse. On GPUs, the load after it waits for all other ranks."""
    own, target = manifest_of_rank(manifest, job.rank), manifest.target
    sizes, files, threads = Sizes(*load.sizes), rank_files(job.rank), load.threads
    if not target.is_host:
        with with_channels(job, target.name):
            return Engine(folder, own, sizes, threads, [card_of(job, target.name, load.uris)], files, agree)
    if threads is None:
        counts = threads_by_shares(default_threads(), [manifest.shares[rank] for rank in job.on_these_cores])
        threads = counts[job.on_these_cores.index(job.rank)]
    return Engine(folder, own, sizes, threads, load.uris, files, agree)


class _Follower:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._engines: dict[int, Engine] = {}

    def _reply(self, value: Any) -> None:
        self._job.send([0], json.dumps(value).encode())

    def _load(self, model: int, load: Load) -> None:
        folder, has_agreed = self._job.folder if load.path is None else Path(load.path), False

        def agree() -> None:
            nonlocal has_agreed
            self._reply(None)
            if not (has_agreed := json.loads(self._job.receive(0))):
                raise _AbandonedError

        try:
            with reading(folder) as manifest:
                if fingerprint(manifest) != load.fingerprint:
                    raise KVPassError(f"{folder} is not the export that rank 0 has; copy it from there again")
                self._engines[model] = open_rank(self._job, folder, manifest, load, agree)
            self._reply(None)
        except _AbandonedError:
            pass
        except KVPassError as error:
            if has_agreed:
                raise
            self._reply(str(error))

    def _run_stage(self, engine: Engine, parts: Sequence[tuple[Sequence[list[int]], int]]) -> None:
        if self._job.rank < self._job.size - 1:
            for lists, _ in parts:
                engine.forward_without_result(Inputs(*lists))
        else:
            rows = [engine.hidden_states(Inputs(*lists))[:count].tobytes() for lists, count in parts]
            self._job.send([0], b"".join(rows))

    def _execute(self, command: str, model: int, *arguments: Any) -> None:
        match command, arguments:
            case "load", _:
                self._load(model, Load(*arguments))
            case "close", []:
                self._engines.pop(model).close()
            case "forward", lists:
                self._engines[model].forward_without_result(Inputs(*lists))
            case "stage", parts:
                self._run_stage(self._engines[model], parts)
            case "write_table", [slot, pages]:
                self._engines[model].write_table(slot, pages)
            case "copy_page", [pool, source, destination]:
                self._engines[model].copy_page(pool, source, destination)
            case "read_page", [number, page]:
                self._job.send([0], self._engines[model].read_page(number, page).tobytes())
            case "write_page", [number, page]:
                self._engines[model].write_page(number, page, np.frombuffer(self._job.receive(0), np.uint8))
            case "cache_bytes", []:
                self._reply(self._engines[model].cache_bytes())
            case _:
                raise KVPassError(f"{command!r:.40} is unknown here; install the same kvpass on every host")

    def run(self) -> None:
        while message := self._job.receive(0):
            self._execute(*json.loads(message))
        for engine in self._engines.values():
            engine.close()


def follow(job: Job) -> NoReturn:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # launchers send them to all, and rank 0 decides
            signal.signal(number, signal.SIG_IGN)
    try:
        _Follower(job).run()
    except Exception as error:
        job.fail(f"rank {job.rank} failed: {one_line(error)}")
    raise SystemExit(1 if job.failure else 0)
