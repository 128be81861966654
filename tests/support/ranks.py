"""Starts MPI jobs, and leaves none of their processes behind."""

import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpass.artifact.manifest import read_manifest

MPIEXEC = Path(sys.executable).parent / "mpiexec"
KVPASS = [sys.executable, "-m", "kvpass"]
PATIENCE = 240  # seconds


def _processes_with(mark):
    """By rank, or else by process id. The launcher gives each rank a session of its own."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pairs = dict(each.partition(b"=")[::2] for each in (folder / "environ").read_bytes().split(b"\0"))
            if pairs.get(b"KVPASS_TEST_JOB") == mark.encode():
                found[int(pairs[b"PMI_RANK"]) if b"PMI_RANK" in pairs else folder.name] = int(folder.name)
    return found


@contextmanager
def started(commands, **environment):
    """A job with one rank for each command. `job.ranks()` gives the process ids of those that are left."""
    mark, words = uuid.uuid4().hex, [word for each in commands for word in (":", "-n", "1", *each)][1:]
    # These ranks share a host, so MPI needs only shared memory.
    environment = {"KVPASS_TEST_JOB": mark, "OMP_NUM_THREADS": "1", "UCX_TLS": "self,sm"} | environment
    with subprocess.Popen(
        [MPIEXEC, "-launcher", "fork", "-hosts", "localhost", *map(str, words)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    ) as job:
        job.ranks = lambda: {key: pid for key, pid in _processes_with(mark).items() if isinstance(key, int)}
        try:
            yield job
        finally:
            for process in _processes_with(mark).values():
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def launch(commands, **environment):
    """(status, stdout, stderr)"""
    with started(commands, **environment) as job:
        out, err = job.communicate(timeout=PATIENCE)
    print(err, file=sys.stderr)  # for the report of a test that expected success
    return job.returncode, out, err


def on_separate_hosts(artifact, folder):
    """A folder for each rank, with only what the manual says to copy there."""
    manifest = read_manifest(artifact)
    folders = [folder / f"host{rank}" for rank in range(manifest.interface.devices)]
    for rank, own in enumerate(folders):
        own.mkdir()
        common = [name for name in manifest.files if not name.startswith("rank")] if rank == 0 else []
        for name in ["manifest.json", f"rank{rank}.vmfb", f"rank{rank}.irpa", *common]:
            os.link(artifact / name, own / name)
    return folders


def url_of_server(job):
    line = next(each for each in job.stderr if each.startswith(("serving", "kvpass:")))
    assert line.startswith("serving"), line
    return re.search(r"http://[\d.:]+", line)[0]


def assert_ends(job, seconds):
    """With a failure, and with no rank left. Gives all that it has printed since."""
    out, err = job.communicate(timeout=seconds)
    assert job.returncode != 0
    deadline = time.monotonic() + seconds
    while job.ranks():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return out + err
