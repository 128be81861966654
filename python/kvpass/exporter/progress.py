"""Shows that a long step is still running, and what it found."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


@contextmanager
def progress(name: str) -> Iterator[None]:
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(_SECONDS_BETWEEN_REPORTS):
            log.info("%s: %.0f s so far", name, time.monotonic() - start)

    log.info("%s ...", name)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    log.info("%s: done in %.1f s", name, time.monotonic() - start)


def warn(warnings: Iterable[str]) -> None:
    for each in warnings:
        log.warning("warning: %s", each)
