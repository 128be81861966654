"""Times each variant of each kernel, and holds its result to the default's."""

import json
import statistics
import sys
import time
import zipfile
from contextlib import ExitStack
from ctypes import c_uint, c_void_p
from typing import Any

import numpy as np
from card import Card
from noise import random_bytes
from records import HERE, SETTINGS, record

_MAX_COPIES = 64
_AGREEMENT = 1e-4  # of the largest result: variants differ only in the order of their sums


def _contents(buffer: dict[str, Any]) -> np.ndarray:
    if "random" in buffer:
        return random_bytes(buffer["random"], buffer["bytes"])
    return np.array(buffer["values"], buffer["dtype"])


class Timer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._card, self._functions = archive, Card(), dict[str, c_void_p]()

    def _function(self, launch: dict[str, Any]) -> c_void_p:
        if (name := launch["ptx"]) not in self._functions:
            self._functions[name] = self._card.load(self._archive.read(name), launch["shared_bytes"])
        return self._functions[name]

    def _seconds(self, graph: c_void_p) -> float:
        times, found = 1 if SETTINGS["is_rehearsal"] else 10, []
        self._card.run(graph, 1)
        for _ in range(SETTINGS["rounds"]):
            start = time.perf_counter()
            self._card.run(graph, times)
            found.append((time.perf_counter() - start) / times)
        return statistics.median(found)

    def time_case(self, case: dict[str, Any]) -> bool:
        """Whether all its variants agree. A graph runs one on each copy of the streamed buffer in turn."""
        card, contents = self._card, {name: _contents(each) for name, each in case["buffers"].items()}
        streamed, size, expected, agree = contents[case["streamed"]], contents["out"].nbytes, None, True
        count = min(-(-SETTINGS["flushing_bytes"] // streamed.nbytes), _MAX_COPIES)
        with ExitStack() as stack:
            first = {name: stack.enter_context(card.holding(each)) for name, each in contents.items()}
            copies = [
                first | {case["streamed"]: stack.enter_context(card.holding(streamed))} for _ in range(count)
            ]
            for name, chain in case["variants"].items():
                launches = [
                    (self._function(launch), launch, [*buffers.values(), c_uint(case["tokens"])])
                    for buffers in copies
                    for launch in chain
                ]
                card.write(first["out"], np.full(size // 4, np.nan, np.float32))
                with card.graph(launches) as graph:
                    seconds = self._seconds(graph) / count
                out = card.read(first["out"], size).view(np.float32)
                expected = out if expected is None else expected
                agrees = bool(np.abs(out - expected).max() < _AGREEMENT * np.abs(expected).max())
                rates = card.rates(case["read_bytes"], case["operations"], seconds)
                record(
                    "kernels", case["name"], variant=name, microseconds=seconds * 1e6, **rates, agrees=agrees
                )
                agree &= agrees
        return agree


if __name__ == "__main__":
    with zipfile.ZipFile(HERE / "variants.zip") as variants:
        timer = Timer(variants)
        agreements = [timer.time_case(case) for case in json.loads(variants.read("cases.json"))]
    sys.exit(not all(agreements))
