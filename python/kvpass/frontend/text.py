"""Loads a checkpoint's tokenizer and chat template, as transformers would use them."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers

from kvpass.artifact.chat_template import render_chat
from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import Checkpoint, read_side_file
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.vision import takes_images

log = logging.getLogger(__name__)

# Stands in for templates of which none is the default: only a prompt that needs one is refused.
_NO_DEFAULT = "{{ raise_exception('of the named chat templates, none is named default') }}"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class TextFormat:
    """How transformers turns this checkpoint's text into ids."""

    tokenizer: Any = None
    processor: Any = None
    template: str | None = None
    is_processors: bool = False
    in_parts: bool = False
    sample_prompt: str = ""  # what the template makes of one message
    refusal: str = ""
    warnings: list[str] = field(default_factory=list)

    def encode(self, text: str) -> list[int]:
        with refusing("the tokenizer fails"):
            return list(self.tokenizer(text)["input_ids"])


@contextmanager
def _warnings_of_transformers() -> Iterator[list[str]]:
    found: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            found.append(" ".join(record.getMessage().split()))

    logger = transformers.utils.logging.get_logger()
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector()], False
    logger.setLevel(logging.WARNING)  # `refusing` puts it back
    logger.warning_once.cache_clear()
    try:
        yield found
    finally:
        logger.handlers, logger.propagate = before


def _load_processor(folder: Path, config: Any, tokenizer: Any) -> Any:
    """What turns an image into tiles and tokens."""
    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        log.warning("the checkpoint has no image processor, so the artifact takes text alone")
        return None
    if config.model_type != "smolvlm":
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    # SmolVLM's own processor is Idefics3's with video added, for which it needs torchvision.
    values, _ = transformers.Idefics3Processor.get_processor_dict(folder)
    kept = {key: values[key] for key in ("image_seq_len", "chat_template") if key in values}
    return transformers.Idefics3Processor(
        transformers.SmolVLMImageProcessorPil.from_pretrained(folder), tokenizer, **kept
    )


def special_tokens_of(tokenizer: Any) -> dict[str, str]:
    return {name: str(each) for name, each in tokenizer.special_tokens_map.items() if isinstance(each, str)}


def _default_of(templates: Any) -> str | None:
    if isinstance(templates, list):  # as tokenizer_config.json has them
        templates = {each["name"]: each["template"] for each in templates}
    template = (
        templates.get("default", _NO_DEFAULT) if templates and isinstance(templates, dict) else templates
    )
    if template and not isinstance(template, str):
        raise KVPassError(f"a chat template must be text, not {template!r:.40}")
    return template or None


def _template_in(path: Path) -> str | None:
    return _default_of(read_side_file(path).get("chat_template"))


def _with_adapters_template(text: TextFormat, base: Path, adapter: Path) -> TextFormat:
    """It counts wherever it is kept, also without a tokenizer beside it."""
    if (path := adapter / CHAT_TEMPLATE_FILE).is_file():
        return replace(text, template=path.read_text(encoding="utf-8"))
    own = _template_in(adapter / "tokenizer_config.json")
    processors = _template_in(adapter / "chat_template.json")
    if processors and (text.processor is not None or not own):
        return replace(text, template=processors, is_processors=True, in_parts=True)
    # A mere copy of the base tokenizer's does not displace the processor's, which knows images.
    if own and (text.processor is None or own != _template_in(base / "tokenizer_config.json")):
        return replace(text, template=own, is_processors=False, in_parts=False)
    return text


def _with_template(text: TextFormat, checkpoint: Checkpoint) -> TextFormat:
    own = _default_of(text.tokenizer.chat_template)
    if text.processor is not None:
        processors = _default_of(text.processor.chat_template)
    else:
        listed, _ = transformers.ProcessorMixin.get_processor_dict(checkpoint.text_files.plain_folder)
        processors = None if own else _default_of(listed.get("chat_template"))
    text = replace(
        text, template=processors or own, is_processors=bool(processors), in_parts=bool(processors)
    )
    if checkpoint.adapter:
        text = _with_adapters_template(text, checkpoint.folder, checkpoint.adapter.plain_folder)
    if text.template == _NO_DEFAULT:
        warning = "no chat template is named default, so prompts need --raw or token ids"
        return replace(text, warnings=[*text.warnings, warning])
    # Given the form of content that it does not expect, a template may leave the text out, or print a list.
    words = "kvpass asks"
    for in_parts in (text.in_parts, not text.in_parts) if text.template else ():
        message = {"role": "user", "content": [{"type": "text", "text": words}] if in_parts else words}
        with suppress(KVPassError):  # one that always fails is refused when it is used
            prompt = render_chat(text.template or "", [message], special_tokens_of(text.tokenizer))
            if words in prompt and repr(words) not in prompt:
                return replace(text, in_parts=in_parts, sample_prompt=prompt)
    return text


def _has_class_in_transformers(folder: Path) -> bool:
    name = str(read_side_file(folder / "tokenizer_config.json").get("tokenizer_class"))
    return name in transformers.__all__ or name.removesuffix("Fast") in transformers.__all__


def load_text_format(checkpoint: Checkpoint, config: Any) -> TextFormat:
    files = checkpoint.text_files
    if not files.has_tokenizer:
        return TextFormat()
    warnings = []
    if files.has_tokenizer_code and not checkpoint.is_trusted:
        reason = "the tokenizer has code of its own, which only an export with --trust-remote-code runs"
        if not _has_class_in_transformers(files.folder):
            return TextFormat(refusal=reason, warnings=[f"{reason}; this artifact runs on token ids"])
        warnings.append(f"{reason}; transformers' class of its name is used")
    config = copy.copy(config)
    config.name_or_path = checkpoint.name  # transformers knows some hub ids to name a wrong class
    with refusing("cannot load the tokenizer"):
        with _warnings_of_transformers() as found:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                files.plain_folder,
                config=config,
                trust_remote_code=checkpoint.runs_tokenizer_code,
                mistral_format=False,
            )
        warnings += [f"transformers warns: {each}" for each in found]
        processor = (
            _load_processor(checkpoint.plain_folder, config, tokenizer) if takes_images(config) else None
        )
        return _with_template(TextFormat(tokenizer, processor, warnings=warnings), checkpoint)
