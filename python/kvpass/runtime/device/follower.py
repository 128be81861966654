"""A rank other than 0. It has no scheduler: it makes the calls that rank 0 sends it, as JSON."""

import json
import signal
import threading
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kvpass.artifact.checksum import checksum_of
from kvpass.artifact.manifest import Manifest, reading
from kvpass.artifact.ranks import manifest_of_rank, rank_files
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.job import Job
from kvpass.runtime.device.sizes import Sizes


def fingerprint(manifest: Manifest) -> str:
    return manifest.hash + checksum_of(json.dumps(manifest.checksums, sort_keys=True).encode())


def open_rank(job: Job, folder: Path, manifest: Manifest, sizes: Sizes, threads: int | None) -> Engine:
    own, threads = manifest_of_rank(manifest, job.rank), job.threads if threads is None else threads
    return Engine(folder, own, sizes, threads, [], rank_files(job.rank))


class _Follower:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._engines: dict[int, Engine] = {}

    def _reply(self, value: Any) -> None:
        self._job.send([0], json.dumps(value).encode())

    def _load(
        self, model: int, path: str | None, expected: str, sizes: list[Any], threads: int | None
    ) -> None:
        folder, refusal = self._job.folder if path is None else Path(path), None
        try:
            with reading(folder) as manifest:
                if fingerprint(manifest) != expected:
                    raise KVPassError(f"{folder} is not the export that rank 0 has; copy it from there again")
                self._engines[model] = open_rank(self._job, folder, manifest, Sizes(*sizes), threads)
        except KVPassError as error:
            refusal = str(error)
        self._reply(refusal)

    def _obey(self, command: str, model: int, *arguments: Any) -> None:
        match command, arguments:
            case "load", _:
                self._load(model, *arguments)
            case "close", []:
                if model in self._engines:  # unless its load was refused
                    self._engines.pop(model).close()
            case "forward", lists:
                self._engines[model].take_part(*lists)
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
            self._obey(*json.loads(message))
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
