"""`kvpass.load`, and the model that it gives."""

import os
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from kvpass.artifact.manifest import read_manifest, reading
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.saved_file import read_cache
from kvpass.runtime.decoding.drafters import Drafter, PromptLookup
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.scheduler import Scheduler
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.sizes import choose_sizes, way_to_more_context
from kvpass.runtime.device.turns import Turns
from kvpass.runtime.drafting import model_drafter, speculation
from kvpass.runtime.generation import Generation
from kvpass.runtime.prompt_cache import read_through_cache
from kvpass.runtime.sequence import Sequence, open_history
from kvpass.runtime.text.answer import DEFAULT_MAX_TOKENS, Answer, Decoding
from kvpass.runtime.text.images import ImagePrompts
from kvpass.runtime.text.tokenizer import Tokenizer

# Far above any real text, but tokenizing a gigabyte only to refuse it would take minutes.
_MOST_CHARACTERS_PER_TOKEN = 256


def _close(engine: Engine, turns: Turns) -> None:
    """Also at exit, when another thread may still be in a call."""
    if turns.is_inherited:
        engine.abandon()
    else:
        turns.close(engine.close)


def _listed(image: Any) -> list[Any]:
    return list(image) if isinstance(image, list | tuple) else [] if image is None else [image]


class Model:
    """A loaded artifact. Answers for several threads are batched; their other calls take turns."""

    def __init__(
        self,
        folder: Path,
        threads: int | None,
        uris: list[str],
        context: int | None = None,
        max_sequences: int | None = None,
        cache_memory: int | str | None = None,
        expects_text: bool = False,
    ) -> None:
        self.folder, self._threads, self._uris = folder, threads, uris
        with reading(folder) as self.manifest, ThreadPoolExecutor(1) as beside:
            sizes = choose_sizes(self.manifest, context, max_sequences, cache_memory)
            self._files = SmallFiles(folder, self.manifest)
            if expects_text:  # while the weights are checked; a fault is met again at the first use
                beside.submit(lambda: self.tokenizer.render_chat([{"role": "user", "content": ""}]))
            self._engine = Engine(folder, self.manifest, sizes, threads, uris)
        self.cache = Cache(self._engine, self.manifest, sizes)
        self.scheduler = Scheduler(self.cache)
        self._close_engine = weakref.finalize(self, _close, self._engine, self.cache.turns)

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self.cache.context

    @property
    def cache_bytes(self) -> list[int]:
        """Per device, from the compiled module's own cache tensors."""
        with self.cache.turns.take():
            return self._engine.cache_bytes()

    @property
    def cache_bytes_used(self) -> list[int]:
        """Per device, of the pages that open sequences and running answers hold."""
        with self.cache.turns.take():
            self.scheduler.tidy()
            return self.cache.bytes_used

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files, self.manifest.text)

    @cached_property
    def images(self) -> ImagePrompts:
        return ImagePrompts(self._files, self.tokenizer, self._engine)

    def new_sequence(self, *, sink_tokens: int | None = None) -> Sequence:
        """With `sink_tokens`, a full cache keeps that many first tokens, and evicts the oldest others."""
        with self.cache.turns.take():
            self.scheduler.tidy()
            return Sequence(self.cache, self.cache.open(sink_tokens), self)

    def restore(self, path: str | os.PathLike[str]) -> Sequence:
        """A new sequence, from a file that `Sequence.save` wrote for this model on any devices."""
        with self.cache.turns.take(), ExitStack() as stack:
            sequence = stack.enter_context(self.new_sequence())
            sequence.history.load(read_cache(self.cache, file_path(path, "a saved cache")))
            stack.pop_all()
            return sequence

    def step(self, sequences: Iterable[Sequence], next_ids: Iterable[int]) -> np.ndarray:
        """Appends one token to each sequence, in one call. Gives [len(sequences), vocab] logits."""
        if not isinstance(sequences, Iterable):
            raise KVPassError("step takes a list of sequences, even for one")
        listed, ids = list(sequences), self._token_ids(next_ids)
        if len(listed) != len(ids) or len(set(map(id, listed))) != len(listed):
            raise KVPassError("step needs one token for each sequence, and no sequence twice")
        with self.cache.turns.take():
            histories = [open_history(self.cache, each) for each in listed]
            try:
                return append(self.cache, [Run(each, [t], 1) for each, t in zip(histories, ids, strict=True)])
            except NotFiniteError as error:
                places = [at for at, each in enumerate(histories) if each.slot.number in error.slots]
                whose = " and ".join(f"sequences[{at}]" for at in places)
                raise NotFiniteError(error.slots, f"of {whose}, the") from None

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        min_new_tokens: int | None = None,
        generation_config: Mapping[str, Any] | str | None = None,
        raw: bool = False,
        draft: "Model | str | os.PathLike[str] | None" = None,
        prompt_lookup: bool = False,
        prompt_cache: str | os.PathLike[str] | None = None,
        image: Any = None,
        sink_tokens: int | None = None,
    ) -> Generation:
        """Yields tokens until an end token, which is not yielded, or `max_tokens`.

        Text goes through the model's chat template, if it has one, unless `raw`. Token ids go in as they are.
        Penalties that are not given are the checkpoint's; `generation_config` overrides any of its settings.
        A `draft`, which is a loaded model or an artifact's folder, and `prompt_lookup` change only the speed.
        So does `prompt_cache`, a file that keeps the prompt's cache for later prompts that start alike.
        An `image` is a path or a PIL image, or a list of those. `sink_tokens` are as for a sequence.
        """
        decoding = Decoding(
            max_tokens,
            temperature,
            top_k,
            top_p,
            seed,
            generation_config,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            min_new_tokens=min_new_tokens,
        )
        sinks = self.cache.check_sinks(sink_tokens)
        if prompt_cache is not None and _listed(image):
            raise KVPassError("--prompt-cache goes by token ids, so it takes no --image")
        if draft is not None and prompt_lookup:
            raise KVPassError("--draft and --prompt-lookup are two ways to draft; choose one")
        ids = self.prompt_ids(prompt, raw, image, is_endless=sinks is not None and prompt_cache is None)
        answer = self.new_answer(ids, decoding, is_chat=isinstance(prompt, str) and not raw)
        drafter: Drafter | None = PromptLookup() if prompt_lookup else None
        if draft is not None:
            loaded = draft if isinstance(draft, Model) else self.load_beside(file_path(draft, "--draft"))
            drafter = model_drafter(loaded, self, answer)
        request = Request(answer, speculation(drafter, self.manifest) if drafter else None, sinks)
        if prompt_cache is not None:
            file = file_path(prompt_cache, "--prompt-cache").absolute()
            request.prepare = partial(read_through_cache, self.cache, file, ids)
        return self.stream(request)

    def close(self) -> None:
        self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stream(self, request: Request) -> Generation:
        return Generation(request, self.scheduler, self.cache.turns, self)

    def new_answer(self, prompt: list[int], decoding: Decoding, *, is_chat: bool) -> Answer:
        return Answer(prompt, decoding, self.tokenizer, self.manifest.interface.logit_count, is_chat=is_chat)

    def load_beside(self, folder: Path, max_sequences: int = 1) -> "Model":
        """A draft model: on this model's own GPUs, if they were chosen and it can use them."""
        other = read_manifest(folder)
        is_alike = other.target.name == self.manifest.target.name
        uris = self._uris[: other.interface.devices] if is_alike else []
        return Model(folder, self._threads, uris, max_sequences=max_sequences if other.has_pages else None)

    def prompt_length(self, prompt: str | Iterable[int], raw: bool, image: Any = None) -> int:
        """In tokens, also if they do not fit."""
        return len(self._encode(prompt, raw, _listed(image), self.manifest.interface.longest_context)[0])

    def prompt_ids(
        self, prompt: str | Iterable[int], raw: bool, image: Any = None, *, is_endless: bool = False
    ) -> list[int]:
        self.cache.turns.check_open()
        ids, tiles = self._encode(prompt, raw, _listed(image), self.context)
        if not is_endless:
            self.cache.check_room(0, len(ids))
        if tiles is None:
            return ids
        with self.cache.turns.take():
            return self.images.embed(ids, tiles)

    def _encode(
        self, prompt: str | Iterable[int], raw: bool, images: list[Any], context: int
    ) -> tuple[list[int], np.ndarray | None]:
        if not isinstance(prompt, str):
            if images:
                raise KVPassError("a prompt with an image must be text")
            return self._token_ids(prompt), None
        if len(prompt) > _MOST_CHARACTERS_PER_TOKEN * context:
            raise KVPassError(
                f"the context of {context} tokens is full: the prompt has {len(prompt):,} characters; "
                + way_to_more_context(self.manifest, context)
            )
        if not images:
            return self._token_ids(self.tokenizer.encode(prompt, raw=raw)), None
        ids, tiles = self.images.process(prompt, images, raw)
        return self._token_ids(ids), tiles

    def _token_ids(self, ids: Iterable[int]) -> list[int]:
        return token_ids(ids, self.manifest.interface.vocab_size)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: str | Iterable[str] | None = None,
    context: int | None = None,
    max_sequences: int | None = None,
    cache_memory: int | str | None = None,
) -> Model:
    """Loads an artifact. `threads` is the total for all its CPU devices, and defaults to the host's cores.

    `device` is a GPU's URI, such as "cuda://0", or a list with one for each of the artifact's devices.
    `context` and `max_sequences` default to the export's. `cache_memory` is each device's, as bytes or as
    text such as "1GiB", and defaults to what that many full sequences need.
    """
    uris: list[Any] = [] if device is None else list(device) if isinstance(device, list | tuple) else [device]
    return Model(file_path(path, "the artifact"), threads, uris, context, max_sequences, cache_memory)
