"""`--prompt-cache`: a prompt is processed only from where it diverges from the saved one."""

import logging
from pathlib import Path

from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.history import History, common_length
from kvpass.runtime.cache.saved_file import read_cache, save_cache

log = logging.getLogger(__name__)


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False  # saving says why, if it is more than a missing file


def read_through_cache(cache: Cache, path: Path, prompt: list[int], history: History) -> int:
    """Fills an empty history with the prompt, which the file then keeps. Gives how much the file had."""
    common = 0
    if _has_content(path):
        saved = read_cache(cache, path)
        common = common_length(saved.tokens, prompt)
        history.load(saved.first(common))
    pending = history.crop_to(prompt)
    pending[:0] = history.pop_uncached()
    reused = len(history)
    log.info("prompt cache: %d of %d tokens reused", reused, len(prompt))
    if common < len(prompt):
        append(cache, [Run(history, pending, 0)])
        save_cache(history.copy_to_host(), cache.manifest, path)
    return reused
