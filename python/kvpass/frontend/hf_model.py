"""Loads a checkpoint through transformers, which knows how its keys are renamed, fused and tied."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from transformers import core_model_loading
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from kvpass.errors import KVPassError, one_line
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.loading_report import check_loaded
from kvpass.frontend.text_part import text_part, without_unbuildable_towers
from kvpass.planning.config_file import read_config
from kvpass.planning.exportable import check_has_code
from kvpass.quantisation.config import QuantisationConfig, read_quantisation, without_quantisation
from kvpass.quantisation.reading import check_still_packed, packed_parameters, read_state
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.scaled_activations import scale_activations, take_activation_scales

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Runs transformers quietly, and turns whatever it raises into a `KVPassError`."""
    hf_logging = transformers.utils.logging
    verbosity, had_bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    except KVPassError:
        raise
    except Exception as error:
        raise KVPassError(f"{what}: {one_line(error)}") from error
    finally:
        hf_logging.set_verbosity(verbosity)
        if had_bars:
            hf_logging.enable_progress_bar()


def load_config(checkpoint: Checkpoint) -> Any:
    """The config without its quantisation, as kvpass reads quantised weights itself."""
    values = without_quantisation(read_config(checkpoint.folder))
    # Where `from_config` looks for the model's own code. A saved one names wherever the model once was.
    values.pop("_name_or_path", None)
    values["name_or_path"] = str(checkpoint.plain_folder)
    check_has_code(values, checkpoint.is_trusted)
    if checkpoint.runs_own_code and (name := values["auto_map"].get("AutoConfig")):
        with refusing("the model's own code rejects the config"):
            return get_class_from_dynamic_module(name, checkpoint.plain_folder).from_dict(values)
    with refusing("transformers rejects the config"):
        return transformers.CONFIG_MAPPING[values.get("model_type")].from_dict(values)


def auto_class(checkpoint: Checkpoint, config: Any) -> Any:
    """A multimodal model is loaded whole, as its text-only class may not know the checkpoint's keys."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if checkpoint.runs_own_code or (is_causal and whole not in (config.architectures or ())):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _file_dtypes(checkpoint: Checkpoint) -> list[torch.dtype]:
    """The float types in the weight files, which may differ from the config's."""
    dtypes = set()
    for path in checkpoint.weight_files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                dtypes |= {FLOAT_TYPES.get(file.get_slice(key).get_dtype().lower()) for key in file.keys()}  # noqa: SIM118
        else:
            dtypes |= {tensor.dtype for tensor in torch.load(path, "meta", weights_only=True).values()}
    return [dtype for dtype in FLOAT_TYPES.values() if dtype in dtypes] or [torch.float32]


@contextmanager
def _matrices_as_saved() -> Iterator[None]:
    """transformers casts all tensors to one type, so a few in f32 would bring a whole model into memory."""
    spawn = core_model_loading.spawn_materialize

    def materialize(pool: Any, tensor: Any, device: Any, dtype: Any, **options: Any) -> Any:
        saved = tensor[...]
        is_kept = saved.dim() > 1 and saved.dtype in FLOAT_TYPES.values()
        return spawn(pool, saved, device, saved.dtype if is_kept else dtype, **options)

    with patch.object(core_model_loading, "spawn_materialize", materialize):
        yield


def _load(checkpoint: Checkpoint, loader: Any, dtype: torch.dtype, source: Any, **keywords: Any) -> Any:
    model, report = loader.from_pretrained(
        source,
        **keywords,
        dtype=dtype,
        trust_remote_code=checkpoint.runs_own_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **EAGER,
    )
    model.get_input_embeddings()  # a model's own code may not say which they are
    check_loaded(model, report, read_config(checkpoint.folder))
    return model


def _load_quantised(
    checkpoint: Checkpoint, config: Any, quantisation: QuantisationConfig, dtype: torch.dtype
) -> Any:
    """transformers is given the plain model's state, in which each quantised weight is still packed."""
    with torch.device("meta"):
        skeleton = auto_class(checkpoint, config).from_config(
            copy.deepcopy(config), trust_remote_code=checkpoint.runs_own_code, **EAGER
        )
    if type(skeleton.config) is not type(config):  # the class is that of the text model alone
        config = config.get_text_config()
    has_own = (checkpoint.folder / "generation_config.json").is_file()
    generation = transformers.GenerationConfig.from_pretrained(checkpoint.plain_folder) if has_own else None
    state = read_state(checkpoint.weight_files, quantisation, names := SavedNames(skeleton))
    activation_scales, packed = take_activation_scales(state, skeleton), packed_parameters(state, names)
    model = _load(
        checkpoint, type(skeleton), dtype, None, config=config, state_dict=state, generation_config=generation
    )
    check_still_packed(model, packed)
    scale_activations(model, activation_scales, dtype)
    return model


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    """The eager model. In the files' own type, which is the default, its weights stay mapped, not copied.

    If the files have several types, the model has the widest, but each matrix keeps its own.
    """
    config, quantisation = load_config(checkpoint), read_quantisation(read_config(checkpoint.folder))
    with refusing(f"cannot load the weights of {checkpoint.name}"), without_unbuildable_towers(config):
        dtypes = [dtype] if dtype else _file_dtypes(checkpoint)
        widest = reduce(torch.promote_types, dtypes)
        with _matrices_as_saved() if len(dtypes) > 1 else nullcontext():
            if quantisation:
                model = _load_quantised(checkpoint, config, quantisation, widest)
            else:
                loader = auto_class(checkpoint, config)
                model = _load(checkpoint, loader, widest, checkpoint.plain_folder, config=config)
    return text_part(model.eval())
