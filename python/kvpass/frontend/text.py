"""Saves what the runtime needs to turn text into tokens without transformers."""

import json
import logging
from pathlib import Path
from typing import Any

import transformers

from kvpass.artifact.manifest import TOKENIZER_FILE, TextSettings
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.vision import takes_images

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """What transformers' `generate` stops at, or failing that the tokenizer's end token."""
    ids = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    if ids is None and tokenizer is not None:
        ids = tokenizer.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _save_processor(checkpoint: Checkpoint, folder: Path) -> bool:
    """What turns an image into tiles and tokens. Its chat template, if it has one, is the model's."""
    if not any((checkpoint.folder / name).is_file() for name in _PROCESSOR_FILES):
        log.warning("the checkpoint has no image processor, so the artifact takes text alone")
        return False
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.plain_folder, trust_remote_code=False)
    processor.save_pretrained(folder)
    return processor.chat_template is not None


def quick_to_load(backend: Any) -> str:
    """Without indentation, and with each merge as one string, which tokenizers reads a quarter faster."""
    text: str = backend.to_str()
    described = json.loads(text)
    merges = [" ".join(pair) for pair in described["model"].get("merges", [])]
    # In that form, a merge is split at every space, and one that looks like a file's header is dropped.
    if not merges or any(merge.count(" ") != 1 or merge.startswith("#version") for merge in merges):
        return text
    described["model"]["merges"] = merges
    return json.dumps(described, ensure_ascii=False, separators=(",", ":"))


def save_text_files(checkpoint: Checkpoint, model: Any, folder: Path) -> TextSettings:
    if not any((checkpoint.folder / name).is_file() for name in _VOCABULARY_FILES):
        log.info("tokenizer: none found; the artifact runs on token ids")
        return TextSettings(_end_tokens(model, None), {})
    with refusing("cannot load the tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.plain_folder, config=model.config, trust_remote_code=checkpoint.runs_own_code
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            log.info(
                "tokenizer: %s has no tokenizer.json form; the artifact runs on token ids",
                type(tokenizer).__name__,
            )
            return TextSettings(_end_tokens(model, tokenizer), {})
        tokenizer.save_pretrained(folder)
        (folder / TOKENIZER_FILE).write_text(quick_to_load(tokenizer.backend_tokenizer), encoding="utf-8")
        in_parts = takes_images(model.config) and _save_processor(checkpoint, folder)
    for path in folder.glob("*.py"):  # a tokenizer's own code, which the runtime does not need
        path.unlink()
    special_tokens = {
        name: str(text) for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
    }
    return TextSettings(_end_tokens(model, tokenizer), special_tokens, content_in_parts=in_parts)
