"""An artifact as a transformers model, for `generate`, pipelines and streamers."""

import os
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvpass.errors import KVPassError
from kvpass.exporter.find_artifact import find_artifact_for
from kvpass.runtime.model import Model, load
from kvpass.runtime.row_sequences import RowSequences

__all__ = ["KVPassModelForCausalLM"]

_IGNORED = -100  # as a label


class _Config(transformers.PreTrainedConfig):
    model_type = "kvpass"


def _with_history(cache: Any, input_ids: torch.Tensor) -> torch.Tensor:
    """transformers' cache is given the token ids in place of keys, so that it crops and reorders those."""
    if cache.get_seq_length() and cache.layers[0].keys.dtype != torch.int64:
        raise KVPassError("the cache is another model's")
    as_keys = input_ids.to(torch.int64)[:, None, :, None]
    return cache.update(as_keys, as_keys, 0)[0][:, 0, :, 0]


def _check_labels(labels: torch.Tensor, shape: torch.Size, logits_to_keep: int, vocab_size: int) -> None:
    if labels.shape != shape or labels.is_floating_point() or logits_to_keep:
        raise KVPassError("labels must be integers in the shape of input_ids, and need all the logits")
    if (((labels < 0) | (labels >= vocab_size)) & (labels != _IGNORED)).any():
        raise KVPassError(f"labels must be token ids below {vocab_size}, or {_IGNORED}")


def _loss(logits: torch.Tensor, labels: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """transformers' mean over the next tokens. Padding has no logits, so it predicts nothing."""
    targets = labels[:, 1:].long().masked_fill(~is_real[:, :-1], _IGNORED)
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), targets.flatten(), ignore_index=_IGNORED
    )


class KVPassModelForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Each row of a batch, and each beam, takes one of `max_sequences`, or waits for one."""

    config_class = _Config
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, model: Model) -> None:
        sizes = {"vocab_size": model.manifest.interface.logit_count, "max_position_embeddings": model.context}
        super().__init__(_Config(name_or_path=str(model.folder), num_hidden_layers=1, **sizes))
        ends = model.manifest.text.end_tokens
        self.generation_config = transformers.GenerationConfig(
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else None,
            **model.manifest.text.generation,
        )
        self._model, self._rows = model, RowSequences(model)
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        device: Any = None,
        context: int | None = None,
        max_sequences: int | None = None,
        cache_memory: int | str | None = None,
        dtype: Any = None,
        torch_dtype: Any = None,
        device_map: Any = None,
        **options: Any,
    ) -> Self:
        """`model` is an artifact, or a hub id or a folder, which is exported with `options`."""
        if {dtype, torch_dtype} - {None, "auto", "float32", torch.float32}:
            raise KVPassError(
                'the logits are float32, so dtype must be "auto"; weights= sets the weights\' type'
            )
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(str(each) not in ("None", "auto", "cpu") for each in places):
            raise KVPassError(
                'the tensors are on the host, so device_map must be "cpu"; device= chooses a GPU'
            )
        return cls(
            load(
                find_artifact_for(model, context, **options),
                threads=threads,
                device=None if device == "cpu" else device,
                context=context,
                max_sequences=max_sequences,
                cache_memory=cache_memory,
            )
        )

    def save_pretrained(self, *arguments: object, **keywords: object) -> None:
        raise KVPassError(f"the model is the artifact {self._model.folder}; copy that folder")

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """Stop strings need a tokenizer. Unless one is given, it is the artifact's."""
        config = keywords.get("generation_config") or self.generation_config
        if keywords.get("stop_strings", config.stop_strings) and keywords.get("tokenizer") is None:
            keywords["tokenizer"] = self._tokenizer
        return super().generate(*arguments, **keywords)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._model.tokenizer.for_transformers()

    def close(self) -> None:
        self._model.close()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        labels: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        """Masked tokens are left out of their row, and get logits of 0. A `loss` has no gradient."""
        others.pop("tokenizer", None)  # `generate` passes it on
        cache = others.pop("past_key_values", None) if cache is None else cache
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise KVPassError(f"an artifact takes token ids and gives logits, so {asked[0]} cannot be used")
        if input_ids is None or input_ids.dim() != 2 or input_ids.is_floating_point():
            raise KVPassError("input_ids must be a [batch, tokens] tensor of integers")
        if cache is not None and type(cache) is not transformers.DynamicCache:
            raise KVPassError("the artifact has its own cache, so leave cache_implementation out")
        cache = transformers.DynamicCache() if cache is None else cache
        (batch, new), held = input_ids.shape, cache.get_seq_length()
        if attention_mask is not None and attention_mask.shape != (batch, held + new):
            raise KVPassError(f"attention_mask must be [{batch}, {held + new}]: the old tokens and the new")
        if labels is not None:
            _check_labels(labels, input_ids.shape, logits_to_keep, self.config.vocab_size)
        is_real = torch.ones(batch, held + new) if attention_mask is None else attention_mask
        is_real = is_real.bool()
        is_wanted = is_real[:, -min(logits_to_keep or new, new) :]
        ids = _with_history(cache, input_ids)
        logits = torch.zeros(*is_wanted.shape, self.config.vocab_size)
        try:
            rows = [row[real].tolist() for row, real in zip(ids, is_real, strict=True)]
            logits[is_wanted] = torch.from_numpy(self._rows.logits(rows, is_wanted.sum(1).tolist()))
        except BaseException:
            cache.crop(-new)
            raise
        loss = None if labels is None else _loss(logits, labels, is_wanted)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=None if use_cache is False else cache)
        return output.to_tuple() if return_dict is False else output


# Or pipelines report that they do not know the class.
transformers.AutoModelForCausalLM.register(_Config, KVPassModelForCausalLM, exist_ok=True)
