"""Prepares a folder that checks and times the CUDA target on a GPU host with no network.

Copy it there, and run `python3 DIR/run.py`.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import transformers
from scales import FULL, REHEARSAL
from tiny_artifacts import export_tiny_models
from variants import write_variants
from weightless import export_without_weights

import kvpass
from kvpass.targets.cuda.ptx import ptx_file

MAX_BYTES = 64 * 2**20
# pip takes these literally, and NumPy's and IREE's wheels have been under each.
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux2014")


def download_wheels(folder: Path, python: str, machine: str) -> bool:
    """With what they need in turn. Gives whether pip found them all."""
    wanted = [f"iree-base-runtime=={metadata.version('iree-base-runtime')}", "numpy", "msgspec"]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    options += [f"--platform={each}_{machine}" for each in _PLATFORMS]
    return subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted]).returncode == 0


def _python_version(text: str) -> str:
    if not (found := re.fullmatch(r"3\.(\d+)", text)) or int(found[1]) < 11:
        raise argparse.ArgumentTypeError(f"must be like 3.12, and 3.11 or later, not {text!r}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/cuda-bundle", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="which must not exist")
    parser.add_argument(
        "--python", type=_python_version, default="3.12", metavar="VERSION", help="the host's (default: 3.12)"
    )
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="the host's")
    parser.add_argument("--no-wheels", action="store_true", help="the host has IREE's runtime and msgspec")
    parser.add_argument("--rehearsal", action="store_true", help="at sizes that tools/simulated-cuda can run")
    arguments = parser.parse_args()
    folder, scale = arguments.folder, REHEARSAL if arguments.rehearsal else FULL
    if folder.exists():
        parser.error(f"{folder} exists")
    if ptx_file() is None:
        parser.error("this installation was built without the CUDA kernels")

    transformers.logging.disable_progress_bar()
    caches = ["__pycache__"]
    shutil.copytree(Path(__file__).with_name("host"), folder, ignore=shutil.ignore_patterns(*caches))
    unneeded = shutil.ignore_patterns(*caches, "objects", "*.so")
    shutil.copytree(Path(kvpass.__file__).parent, folder / "kvpass", ignore=unneeded)
    if not arguments.no_wheels and not download_wheels(
        folder / "wheels", arguments.python, arguments.machine
    ):
        shutil.rmtree(folder)
        sys.exit(f"pip got no wheels for Python {arguments.python} on {arguments.machine}")
    write_variants(folder / "variants.zip", scale)
    with tempfile.TemporaryDirectory() as name:
        scratch, artifacts = Path(name), Path(name, "artifacts")
        export_tiny_models(artifacts / "tiny", scratch, scale)
        for weights in scale.weights:
            print(f"compiling the large model for {weights} weights", flush=True)
            export_without_weights(artifacts / "large" / weights, scratch, scale, weights)
        # Their modules are mostly the same PTX. Only a rebuild reads their IR.
        with tarfile.open(folder / "artifacts.tar.xz", "w:xz", preset=2) as archive:
            archive.add(artifacts, ".", filter=lambda each: None if each.name.endswith(".mlir.gz") else each)
    # Last, as it marks the bundle whole.
    settings = asdict(scale) | {"python": None if arguments.no_wheels else arguments.python}
    (folder / "settings.json").write_text(json.dumps(settings, indent=2))

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} takes {size / 2**20:.1f} MiB; on the host, run: python3 {folder / 'run.py'}")
    if size >= MAX_BYTES:
        sys.exit(f"that is over {MAX_BYTES // 2**20} MiB")


if __name__ == "__main__":
    main()
