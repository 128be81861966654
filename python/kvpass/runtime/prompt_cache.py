"""`--prompt-cache`: a prompt is processed only from where it parts from the saved one."""

import logging
from pathlib import Path

from kvpass.runtime.cache_file import restore_cache
from kvpass.runtime.sequence import Sequence, common_length

log = logging.getLogger(__name__)


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False  # saving says why, if it is more than a missing file


def read_through_cache(sequence: Sequence, prompt: list[int], path: Path) -> list[int]:
    """Fills an empty sequence with all but the prompt's last token, which it gives. The file keeps them."""
    with sequence._model._using(sequence):
        if _has_content(path):
            restore_cache(sequence, path)
        is_saved = common_length(sequence._tokens, prompt) == len(prompt)
        pending = sequence._crop_to(prompt)
        reused = 0 if len(sequence) < sequence._floor else len(sequence)
        log.info("prompt cache: %d of %d tokens reused", reused, len(prompt))
        if not is_saved:
            sequence._run(pending, 0)
            sequence.save(path)
        return sequence._crop_to(prompt)
