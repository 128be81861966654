"""Gives the large model random weights, and times it as `kvpass bench` does. Usage: large.py WEIGHTS"""

import json
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from card import Card
from noise import random_blocks
from records import ARTIFACTS, SCRATCH, SETTINGS, record

import kvpass
from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import WEIGHTS_FILE, read_manifest
from kvpass.bench.timing import time_decoding, time_prefills
from kvpass.weights.archive import ArchiveWriter


def with_random_weights(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
    missing, index = json.loads((source / "missing.json").read_text()), rt.ParameterIndex()
    index.load(str(source / WEIGHTS_FILE))
    small = {key: bytes(entry.file_view) for key, entry in index.items()}
    sizes = {key: len(data) for key, data in small.items()} | {
        key: size for key, (_, size) in missing.items()
    }
    with ArchiveWriter(folder / WEIGHTS_FILE, sizes) as writer:
        for key in sizes:
            writer.write(key, memoryview(small.get(key) or b"".join(random_blocks(*missing[key]))))
    manifest = read_manifest(folder)
    files = manifest.files | {WEIGHTS_FILE: (folder / WEIGHTS_FILE).stat().st_size}
    replace(manifest, files=files, checksums=manifest.checksums | {WEIGHTS_FILE: ""}).write(folder)
    return folder


def main(weights: str) -> None:
    card, rounds = Card(), SETTINGS["rounds"]
    with kvpass.load(with_random_weights(ARTIFACTS / "large" / weights, SCRATCH / weights)) as model:
        for timing in time_decoding(model, SETTINGS["depths"], rounds):
            rate = statistics.median(timing.rates)
            figures = {"tokens/s": rate} | card.rates(timing.work, 0, 1 / rate)
            record(weights, f"decode at depth {timing.tokens}", **figures)
        for timing in time_prefills(model, SETTINGS["prefills"], rounds):
            rate = statistics.median(timing.rates)
            record(
                weights,
                f"prefill of {timing.tokens}",
                **{"tokens/s": rate} | card.rates(0, timing.work, 1 / rate),
            )


if __name__ == "__main__":
    main(sys.argv[1])
