"""Loads a checkpoint through transformers, which knows how its keys are renamed, fused and tied."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.quantised_files import read_state
from kvpass.planning.config_file import read_config
from kvpass.planning.quantisation import Quantisation, read_quantisation

log = logging.getLogger(__name__)

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Runs transformers quietly, and makes a refusal of whatever it raises."""
    hf_logging = transformers.utils.logging
    verbosity, had_bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    except KVPassError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise KVPassError(f"{what}: {reason}") from error
    finally:
        hf_logging.set_verbosity(verbosity)
        if had_bars:
            hf_logging.enable_progress_bar()


def _own_code_refusal(checkpoint: Checkpoint, reason: str) -> KVPassError:
    way_out = (
        "; it has code of its own, which --trust-remote-code would run" if checkpoint.has_own_code else ""
    )
    return KVPassError(reason + way_out)


def load_config(checkpoint: Checkpoint) -> Any:
    """Of the plain model: quantised weights are ours to read."""
    values = dict(read_config(checkpoint.folder))
    model_type = values.get("model_type")
    values.pop("quantization_config", None)
    if checkpoint.runs_own_code and (name := values["auto_map"].get("AutoConfig")):
        with refusing("the model's own code rejects the config"):
            return get_class_from_dynamic_module(name, checkpoint.plain_folder).from_dict(values)
    if model_type not in transformers.CONFIG_MAPPING:
        raise _own_code_refusal(checkpoint, f"transformers has no model of type {model_type!r}")
    with refusing("transformers rejects the config"):
        return transformers.CONFIG_MAPPING[model_type].from_dict(values)


def auto_class(checkpoint: Checkpoint, config: Any) -> Any:
    if checkpoint.runs_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    reason = f"transformers has no causal language model of type {config.model_type!r}"
    raise _own_code_refusal(checkpoint, reason)


def file_dtypes(checkpoint: Checkpoint) -> list[torch.dtype]:
    """What the config says need not be what the files hold."""
    dtypes = set()
    for path in checkpoint.weight_files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                dtypes |= {FLOAT_TYPES.get(file.get_slice(key).get_dtype().lower()) for key in file.keys()}  # noqa: SIM118
        else:
            dtypes |= {tensor.dtype for tensor in torch.load(path, "meta", weights_only=True).values()}
    return [dtype for dtype in FLOAT_TYPES.values() if dtype in dtypes] or [torch.float32]


def _kind_of(key: str) -> str:
    """The same for a module's weight and bias, in every layer."""
    return re.sub(r"\.\d+(?=\.)|\.(weight|bias)$", "", key)


def _quantised_source(
    checkpoint: Checkpoint, config: Any, quantisation: Quantisation
) -> tuple[Any, dict[str, Any]]:
    """The model's class, and what it loads in place of the folder."""
    with torch.device("meta"):
        skeleton = auto_class(checkpoint, config).from_config(
            copy.deepcopy(config), trust_remote_code=checkpoint.runs_own_code, **EAGER
        )
    has_own = (checkpoint.folder / "generation_config.json").is_file()
    return type(skeleton), {
        "pretrained_model_name_or_path": None,
        "state_dict": read_state(checkpoint.weight_files, quantisation, skeleton),
        "generation_config": transformers.GenerationConfig.from_pretrained(checkpoint.plain_folder)
        if has_own
        else None,
    }


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    """The eager model. In the files' own type, which is the default, its weights stay mapped, not copied."""
    quantisation, config = read_quantisation(read_config(checkpoint.folder)), load_config(checkpoint)
    with refusing(f"cannot load the weights of {checkpoint.name}"):
        loader = auto_class(checkpoint, config)
        source = {"pretrained_model_name_or_path": checkpoint.plain_folder}
        if quantisation:
            loader, source = _quantised_source(checkpoint, config, quantisation)
        model, report = loader.from_pretrained(
            **source,
            config=config,
            dtype=dtype or reduce(torch.promote_types, file_dtypes(checkpoint)),
            trust_remote_code=checkpoint.runs_own_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **EAGER,
        )
        model.get_input_embeddings()  # a model's own code may not say which they are
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise KVPassError(
            f"the checkpoint lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else "")
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, saved, expected = mismatched[0]
        raise KVPassError(
            f"{key} is {list(saved)} in the checkpoint, but the config makes it {list(expected)}"
        )
    # With too few layers or no biases in the config, the rest would be left out, and the model would run.
    used, unused = {_kind_of(key) for key in model.state_dict()}, sorted(report["unexpected_keys"])
    if needed := [key for key in unused if _kind_of(key) in used]:
        raise KVPassError(f"the config has no use for {needed[0]}, so it does not describe this checkpoint")
    if scales := [key for key in unused if re.search(r"(scale|zero)[^.]*$", key)]:
        raise KVPassError(
            f"{scales[0]} belongs to a way of quantising that is not supported, or not in the config"
        )
    if unused:
        log.warning(
            "the model does not use %d of the checkpoint's tensors, such as %s", len(unused), unused[0]
        )
    return model.eval()
