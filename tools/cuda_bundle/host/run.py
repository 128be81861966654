"""Checks and times kvpass's CUDA target on this host's first GPU. It needs no network and installs nothing.

Each part is a process with a time limit, so that a fault or a hang loses only its own figures.
"""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TIMED_OUT = "ran out of time"


def _parts(settings: dict) -> dict[str, tuple[list[str], int]]:
    """Each one's command and its most seconds, the most telling first."""
    first, *others = ({each: (["large.py", each], 150)} for each in settings["weights"])
    parts = {"tiny": (["tiny.py"], 150)} | first
    parts |= {"pytorch": (["pytorch.py"], 90), "kernels": (["kernels.py"], 200)}
    return parts | {name: part for each in others for name, part in each.items()}


def _run(command: list[str], seconds: float, environment: dict[str, str]) -> str:
    """Gives what went wrong, if anything."""
    if seconds <= 0:
        return TIMED_OUT
    with subprocess.Popen([sys.executable, *command], cwd=HERE, env=environment, process_group=0) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        finally:
            if process.returncode is None:  # with any processes of its own
                os.killpg(process.pid, signal.SIGKILL)
    return f"failed with status {status}" if status else ""


def main() -> int:
    start, settings = time.monotonic(), json.loads((HERE / "settings.json").read_text())
    parts = _parts(settings)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="some of the parts")
    parser.add_argument(
        "--results", type=Path, default=Path("results.jsonl"), help="each figure is added to it"
    )
    parser.add_argument("--seconds", type=float, default=560, help="for all parts together (default: 560)")
    parser.add_argument(
        "--scratch", metavar="DIR", help="for 16 GB of weights (default: the temporary folder)"
    )
    arguments = parser.parse_args()
    if settings["python"] not in (None, own := "{}.{}".format(*sys.version_info)):
        parser.error(
            f"the wheels are for Python {settings['python']}; prepare the bundle with --python {own}"
        )
    if arguments.scratch and not Path(arguments.scratch).is_dir():
        parser.error(f"--scratch {arguments.scratch} is no folder")
    try:
        ctypes.CDLL("libcuda.so.1")
        arguments.results.touch()
    except OSError as error:
        parser.error(f"this needs NVIDIA's driver, and a file for its results: {error}")

    faults = {}
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        site = Path(scratch, "site").resolve()
        for wheel in HERE.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        with tarfile.open(HERE / "artifacts.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
            archive.extractall(artifacts := site.with_name("artifacts"))
        for name in arguments.only:
            print(f"\n== {name}, at {time.monotonic() - start:.0f} s", flush=True)
            command, seconds = parts[name]
            paths = [*[str(site)] * (name != "pytorch"), os.environ.get("PYTHONPATH")]  # it has its own NumPy
            with tempfile.TemporaryDirectory(dir=site.parent) as own_scratch:
                environment = os.environ | {
                    "PYTHONPATH": os.pathsep.join(filter(None, paths)),
                    "BUNDLE_RESULTS": str(arguments.results.resolve()),
                    "BUNDLE_ARTIFACTS": str(artifacts),
                    "BUNDLE_SCRATCH": own_scratch,
                }
                if fault := _run(
                    command, min(seconds, start + arguments.seconds - time.monotonic()), environment
                ):
                    faults[name] = fault
    print(f"\nended after {time.monotonic() - start:.0f} s; the figures are in {arguments.results}")
    if settings["is_rehearsal"]:
        print("This was a rehearsal: its times mean nothing.")
    for name, fault in faults.items():
        print(f"{name}: {fault}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
