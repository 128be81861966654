"""`kvpass.load`, and the model that it gives."""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast, overload

import numpy as np

from kvpass.artifact.manifest import Manifest, read_manifest, reading
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import token_ids, whole_number
from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.saved_file import read_cache
from kvpass.runtime.decoding.drafters import PromptLookup
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.scheduler import Scheduler
from kvpass.runtime.decoding.scoring_request import ScoringRequest
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.launcher import follow_unless_first, launcher_hidden
from kvpass.runtime.device.lock import EngineLock
from kvpass.runtime.device.sizes import choose_sizes
from kvpass.runtime.drafting import model_drafter, speculation
from kvpass.runtime.generation import Generation
from kvpass.runtime.prompt_cache import read_through_cache
from kvpass.runtime.prompts import Encoded, Prompt, PromptEncoder
from kvpass.runtime.sequence import Sequence, open_history
from kvpass.runtime.text.answer import Answer
from kvpass.runtime.text.conversation import Conversation, Message
from kvpass.runtime.text.images import ImagePrompts
from kvpass.runtime.text.options import Decoding
from kvpass.runtime.text.tokenizer import Tokenizer

MAX_ANSWERS = 128  # to one prompt
# Without a limit, an answer ends with the context. If that leaves it less than this, the prompt was too long.
_MIN_ROOM = 256
_NO_IMAGE_IN_PROMPT_CACHE = "--prompt-cache goes by token ids, so it takes no --image"

Given = str | Iterable[int] | list[Message]


def _engine_type(manifest: Manifest) -> type[Engine]:
    if not manifest.is_distributed:
        return Engine
    from kvpass.runtime.device.leader import Leader  # here, as it would delay every first token

    return cast(type[Engine], Leader)


def _close(engine: Engine, lock: EngineLock) -> None:
    """Also at exit, when another thread may still be in a call."""
    if lock.is_inherited:
        engine.leak()
    else:
        lock.close(engine.close)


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
        follow_unless_first(folder)
        self.folder, self._threads, self._uris = folder, threads, uris
        with reading(folder) as self.manifest, ThreadPoolExecutor(1) as background:
            sizes = choose_sizes(self.manifest, context, max_sequences, cache_memory)
            self._files = SmallFiles(folder, self.manifest)
            if expects_text:  # while the weights are checked; any error recurs at the first use
                background.submit(lambda: self.tokenizer.render_chat([{"role": "user", "content": ""}]))
            with launcher_hidden():
                self._engine = _engine_type(self.manifest)(folder, self.manifest, sizes, threads, uris)
        self.cache = Cache(self._engine, self.manifest, sizes)
        self.scheduler = Scheduler(self.cache)
        self._close_engine = weakref.finalize(self, _close, self._engine, self.cache.lock)

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self.cache.context

    @property
    def cache_bytes(self) -> list[int]:
        """Per device, from the compiled module's own cache tensors."""
        with self.cache.lock.held():
            return self._engine.cache_bytes()

    @property
    def cache_bytes_used(self) -> list[int]:
        """Per device, of the pages that open sequences and running answers hold."""
        with self.cache.lock.held():
            self.scheduler.sweep()
            return self.cache.bytes_used

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files, self.manifest.text, self.manifest.interface.logit_count)

    @cached_property
    def _prompts(self) -> PromptEncoder:
        return PromptEncoder(self._files, self.manifest, self.tokenizer, self._engine)

    @property
    def images(self) -> ImagePrompts:
        return self._prompts.images

    def new_sequence(self, *, sink_tokens: int | None = None) -> Sequence:
        """With `sink_tokens`, a full cache keeps that many first tokens, and evicts the oldest others."""
        with self.cache.lock.held():
            self.scheduler.sweep()
            return Sequence(self.cache, self.cache.open(sink_tokens), self)

    def restore(self, path: str | os.PathLike[str]) -> Sequence:
        """A new sequence, from a file that `Sequence.save` wrote for this model on any devices."""
        with self.cache.lock.held(), ExitStack() as stack:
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
        with self.cache.lock.held():
            histories = [open_history(self.cache, each) for each in listed]
            try:
                return append(self.cache, [Run(each, [t], 1) for each, t in zip(histories, ids, strict=True)])
            except NotFiniteError as error:
                places = [at for at, each in enumerate(histories) if each.slot.number in error.slots]
                whose = " and ".join(f"sequences[{at}]" for at in places)
                raise NotFiniteError(error.slots, f"of {whose}, the") from None

    @overload
    def generate(self, prompt: Given, *, n: int, **options: Any) -> list[Generation]: ...
    @overload
    def generate(self, prompt: Given, **options: Any) -> Generation: ...

    def generate(
        self,
        prompt: Given,
        *,
        n: int | None = None,
        raw: bool = False,
        image: Any = None,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        draft: "Model | str | os.PathLike[str] | None" = None,
        prompt_lookup: bool = False,
        prompt_cache: str | os.PathLike[str] | None = None,
        cache_salt: str | None = None,
        sink_tokens: int | None = None,
        **options: Any,
    ) -> Generation | list[Generation]:
        """Yields tokens until an end token, which is not yielded, a stop string or `max_tokens`.

        Text and messages go through the model's chat template, unless `raw`. Token ids go in as they are.
        The `options` are the fields of `Decoding`. With `n`, it gives a list of answers from one prefill.
        A `draft`, which is a loaded model or an artifact's folder, and `prompt_lookup` change only the speed.
        So does `prompt_cache`, a file that keeps the prompt's cache for later prompts that start alike.
        An `image` is a path or a PIL image, or a list of those. `sink_tokens` are as for a sequence.
        """
        decoding = Decoding(**options)
        answers = self.answers(
            Prompt(prompt, raw, image, system, chat_template_kwargs, decoding.offered),
            decoding,
            1 if n is None else n,
            draft=draft,
            prompt_lookup=prompt_lookup,
            prompt_cache=prompt_cache,
            cache_salt=cache_salt,
            sink_tokens=sink_tokens,
        )
        return answers[0] if n is None else answers

    def answers(
        self,
        asked: Prompt,
        decoding: Decoding,
        n: int,
        *,
        draft: "Model | str | os.PathLike[str] | None" = None,
        prompt_lookup: bool = False,
        prompt_cache: str | os.PathLike[str] | None = None,
        cache_salt: str | None = None,
        sink_tokens: int | None = None,
    ) -> list[Generation]:
        """As `generate`, with options that are checked already, so that many prompts can share them."""
        count = whole_number(n, "-n", 1, MAX_ANSWERS)
        self.cache.check_sinks(sink_tokens)
        if draft is not None and prompt_lookup:
            raise KVPassError("--draft and --prompt-lookup are two ways to draft; choose one")
        if decoding.prompt_logprobs is not None and (prompt_cache is not None or sink_tokens is not None):
            raise KVPassError(
                "--prompt-logprobs runs the whole prompt, without --prompt-cache or --sink-tokens"
            )
        if not isinstance(cache_salt, str | None):
            raise KVPassError(f"cache_salt must be text, not {cache_salt!r:.40}")
        if prompt_cache is not None and asked.images:
            raise KVPassError(_NO_IMAGE_IN_PROMPT_CACHE)
        ids, tiles, chat = self._encode(asked, is_endless=sink_tokens is not None and prompt_cache is None)
        if prompt_cache is not None and tiles is not None:
            raise KVPassError(_NO_IMAGE_IN_PROMPT_CACHE)
        sinks = self.sinks_for(sink_tokens, chat)
        if draft is not None and not isinstance(draft, Model):
            draft = self.load_draft(file_path(draft, "--draft"), min(count, self.cache.slots))

        requests: list[Request] = []
        for number in range(count):
            answer = self.new_answer(ids, decoding, is_chat=chat is not None, sinks=sinks, number=number)
            drafter = (
                model_drafter(draft, self, answer) if draft else PromptLookup() if prompt_lookup else None
            )
            proposer = speculation(drafter, self.manifest) if drafter else None
            if decoding.prompt_logprobs is None:
                requests.append(Request(answer, proposer, sinks))
            else:
                requests.append(ScoringRequest(answer, proposer, decoding.prompt_logprobs))
            requests[-1].salt = cache_salt
        if prompt_cache is not None:
            file = file_path(prompt_cache, "--prompt-cache").absolute()
            requests[0].prepare = partial(read_through_cache, self.cache, file, ids)
        group = deque(requests)
        return [Generation(each, self.scheduler, self.cache.lock, self, group) for each in requests]

    def close(self) -> None:
        self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stream(self, request: Request) -> Generation:
        return Generation(request, self.scheduler, self.cache.lock, self)

    def new_answer(
        self, prompt: list[int], decoding: Decoding, *, is_chat: bool, sinks: int | None, number: int
    ) -> Answer:
        room = max(self.cache.capacity - (len(prompt) if sinks is None else 0), _MIN_ROOM)
        logit_count = self.manifest.interface.logit_count
        return Answer(
            prompt, decoding, self.tokenizer, logit_count, is_chat=is_chat, room=room, number=number
        )

    def sinks_for(self, sink_tokens: int | None, chat: Conversation | None) -> int | None:
        """As many as were asked for, or as keep the system message."""
        if (sinks := self.cache.check_sinks(sink_tokens)) is None or chat is None:
            return sinks
        if (length := chat.system_length(self.tokenizer)) > self.context - 2:
            raise KVPassError(f"the system message fills the context; {self.cache.way_to_more_room}")
        return max(sinks, length)

    def load_draft(self, folder: Path, max_sequences: int = 1) -> "Model":
        """A draft model: on this model's own GPUs, if they were chosen and it can use them."""
        other = read_manifest(folder)
        is_alike = other.target.name == self.manifest.target.name
        uris = self._uris[: other.interface.devices] if is_alike else []
        return Model(folder, self._threads, uris, max_sequences=max_sequences if other.has_pages else None)

    def prompt_length(self, prompt: Given, *settings: Any, **keywords: Any) -> int:
        """In tokens, also if they do not fit. The arguments are those of a `Prompt`."""
        longest = self.manifest.interface.longest_context
        return len(self._prompts.encode(Prompt(prompt, *settings, **keywords), longest).ids)

    def prompt_ids(self, prompt: Given, *settings: Any, **keywords: Any) -> list[int]:
        """As `generate` runs them. The arguments are those of a `Prompt`."""
        return self._encode(Prompt(prompt, *settings, **keywords)).ids

    def _encode(self, prompt: Prompt, *, is_endless: bool = False) -> Encoded:
        self.cache.lock.check_open()
        encoded = self._prompts.encode(prompt, self.context)
        if not is_endless:
            self.cache.check_room(0, len(encoded.ids))
        if encoded.tiles is None:
            return encoded
        with self.cache.lock.held():
            return encoded._replace(ids=self.images.embed(encoded.ids, encoded.tiles))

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

    Under `mpiexec`, with an artifact made with `distributed`, only rank 0 returns. The other ranks work for
    it, and exit when it does. `threads` is then each rank's.
    """
    uris: list[Any] = [] if device is None else list(device) if isinstance(device, list | tuple) else [device]
    return Model(file_path(path, "the artifact"), threads, uris, context, max_sequences, cache_memory)
