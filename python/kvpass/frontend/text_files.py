"""Saves what the runtime needs of a tokenizer, a chat template and a generation config."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save

from kvpass.artifact.generation_config import in_effect, sampling_of
from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, is_plain_name
from kvpass.artifact.manifest_parts import TextSettings
from kvpass.errors import KVPassError, one_line
from kvpass.frontend.checkpoint import Checkpoint, read_side_file
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.response_templates import find_response_template
from kvpass.frontend.text import TextFormat, special_tokens_of
from kvpass.frontend.tool_formats import find_tool_format

log = logging.getLogger(__name__)

_CONFIG_FILE = "tokenizer_config.json"
# A tokenizer that has its own of any of these does more than its tokenizer.json says.
_TEXT_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode", "apply_chat_template")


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


def _is_all_in_json(tokenizer: Any) -> bool:
    plain = transformers.TokenizersBackend
    return isinstance(tokenizer, plain) and all(
        getattr(type(tokenizer), name) is getattr(plain, name) for name in _TEXT_METHODS
    )


def _copy_with_code(tokenizer: Any, source: Path, folder: Path) -> None:
    """Its files as they came, since a model's own class often cannot save them."""
    for name in {
        *tokenizer.vocab_files_names.values(),
        TOKENIZER_FILE,
        "special_tokens_map.json",
        "added_tokens.json",
    }:
        if is_plain_name(name) and (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    module, *_ = custom_object_save(tokenizer, folder)  # also from another repository
    classes = {"AutoTokenizer": [f"{Path(module).stem}.{type(tokenizer).__name__}", None]}
    (folder / _CONFIG_FILE).write_text(
        json.dumps(read_side_file(source / _CONFIG_FILE) | {"auto_map": classes})
    )


def _check_reloads(text: TextFormat, folder: Path, is_trusted: bool) -> None:
    sample = "A text, with 12 ünusual\n  words: 日本."
    try:
        again = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted)
        fault = "" if again(sample)["input_ids"] == text.encode(sample) else "it gives other ids"
    except Exception as error:  # its own code may fail in any way
        fault = one_line(error)
    if fault:
        raise KVPassError(f"the tokenizer does not load again from a copy of its files: {fault}")


def generation_config_of(checkpoint: Checkpoint, model: Any) -> Any:
    if checkpoint.adapter and (checkpoint.adapter.folder / "generation_config.json").is_file():
        with refusing("cannot load the adapter's generation config"):
            return transformers.GenerationConfig.from_pretrained(checkpoint.adapter.plain_folder)
    return getattr(model, "generation_config", None) or model.config


def end_tokens_of(generation: Any, tokenizer: Any) -> list[int]:
    """A tuned model ends its turn with the tokenizer's, while the generation config may be its base's."""
    ends = getattr(generation, "eos_token_id", None)
    ends = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
    return [each for each in dict.fromkeys(ends) if each is not None]


def save_text_files(checkpoint: Checkpoint, text: TextFormat, model: Any, folder: Path) -> TextSettings:
    generation, tokenizer = generation_config_of(checkpoint, model), text.tokenizer
    values = json.loads(generation.to_json_string(use_diff=False))
    settings = TextSettings(
        end_tokens=end_tokens_of(generation, tokenizer),
        special_tokens={},
        content_in_parts=text.in_parts,
        refusal=text.refusal,
        generation=in_effect(values),
        sampling=sampling_of(values),
    )
    if tokenizer is None:
        return settings
    with refusing("cannot save the tokenizer"):
        is_plain = _is_all_in_json(tokenizer)
        if checkpoint.runs_tokenizer_code and not is_plain:
            _copy_with_code(tokenizer, checkpoint.text_files.plain_folder, folder)
        else:
            tokenizer.save_pretrained(folder)
        if text.processor is not None:
            text.processor.save_pretrained(folder)
        if text.template is not None:
            (folder / CHAT_TEMPLATE_FILE).write_text(text.template, encoding="utf-8")
        if is_plain:
            backend = (tokenizer if text.processor is None else text.processor.tokenizer).backend_tokenizer
            (folder / TOKENIZER_FILE).write_text(quick_to_load(backend), encoding="utf-8")
            for path in folder.glob("*.py"):
                path.unlink()
        else:
            _check_reloads(text, folder, checkpoint.runs_tokenizer_code)
            log.info(
                "tokenizer: %s is more than a tokenizer.json, so text needs transformers",
                type(tokenizer).__name__,
            )
    with refusing("the tokenizer's response_template is damaged"):
        response = (
            find_response_template(tokenizer, model.config, text.template, text.sample_prompt)
            if text.template
            else {}
        )
        calls = (
            find_tool_format(tokenizer, model.config, text.template, text.sample_prompt)
            if text.template
            else {}
        )
    return replace(
        settings,
        special_tokens=special_tokens_of(tokenizer),
        template_is_processors=text.is_processors,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        chat_control_tokens=list(tokenizer.chat_control_tokens or []),
        needs_transformers=not is_plain,
        has_own_code=checkpoint.runs_tokenizer_code and not is_plain,
        response_template=response,
        tool_calls=calls,
    )
