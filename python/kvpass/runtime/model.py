"""`kvpass.load`, and the model that it gives."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from kvpass.artifact.manifest import read_manifest, reading
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.answer import DEFAULT_MAX_TOKENS, Answer, Decoding
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.batch import Batch, NotFiniteError, chunk_tokens
from kvpass.runtime.cache_file import restore_cache
from kvpass.runtime.cache_store import CacheStore
from kvpass.runtime.engine import Engine
from kvpass.runtime.generation import Generation, Tally, generate_tokens
from kvpass.runtime.sequence import Sequence
from kvpass.runtime.sink_sequence import SinkSequence
from kvpass.runtime.text.images import ImagePrompts
from kvpass.runtime.text.tokenizer import Tokenizer

# Far above any real text, but tokenizing a gigabyte only to refuse it would take minutes.
_MOST_CHARACTERS_PER_TOKEN = 256


def _close(engine: Engine, lock: AbstractContextManager[Any], process: int) -> None:
    """Also at exit, when another thread may still be in a call."""
    if os.getpid() != process:
        engine.abandon()
        return
    with lock:
        engine.close()


class Model:
    """A loaded artifact. Calls from several threads take turns."""

    def __init__(
        self, folder: Path, threads: int | None, uris: list[str], expects_text: bool = False
    ) -> None:
        self._folder, self._threads, self._uris = folder, threads, uris
        with reading(folder) as self._manifest, ThreadPoolExecutor(1) as beside:
            self._files = SmallFiles(folder, self._manifest)
            if expects_text:  # while the weights are checked; a fault is met again at the first use
                beside.submit(lambda: self._tokenizer.render_chat([{"role": "user", "content": ""}]))
            self._engine = Engine(folder, self._manifest, threads, uris)
        self._interface = self._manifest.interface
        self._shortest_window = min(filter(None, self._manifest.work.windows), default=self.context)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._close_engine = weakref.finalize(self, _close, self._engine, self._lock, self._process)
        # Weak, so that a sequence which nobody can use any more frees its slot.
        self._slots: weakref.WeakValueDictionary[int, Sequence] = weakref.WeakValueDictionary()

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self._interface.context

    @property
    def cache_bytes(self) -> list[int]:
        """Per device, from the compiled module's own cache tensors."""
        with self._using():
            return self._engine.cache_bytes()

    def new_sequence(self, *, sink_tokens: int | None = None) -> Sequence:
        """With `sink_tokens`, a full cache keeps that many first tokens, and evicts the oldest others."""
        with self._using():
            count = self._interface.max_sequences
            slot = next((slot for slot in range(count) if slot not in self._slots), None)
            if slot is None:
                raise KVPassError(
                    f"all {count} sequence slots are in use; close one, or export with more --max-sequences"
                )
            sequence = Sequence(self, slot) if sink_tokens is None else SinkSequence(self, slot, sink_tokens)
            self._slots[slot] = sequence
            return sequence

    def restore(self, path: str | os.PathLike[str]) -> Sequence:
        """A new sequence, from a file that `Sequence.save` wrote for this model on any devices."""
        with self._using(), ExitStack() as stack:
            sequence = stack.enter_context(self.new_sequence())
            restore_cache(sequence, file_path(path, "a saved cache"))
            stack.pop_all()
            return sequence

    def step(self, sequences: Iterable[Sequence], next_ids: Iterable[int]) -> np.ndarray:
        """Appends one token to each sequence, in one call. Gives [len(sequences), vocab] logits."""
        if not isinstance(sequences, Iterable):
            raise KVPassError("step takes a list of sequences, even for one")
        listed, ids = list(sequences), self._token_ids(next_ids)
        if len(listed) != len(ids) or len(set(map(id, listed))) != len(listed):
            raise KVPassError("step needs one token for each sequence, and no sequence twice")
        try:
            return self._append([(sequence, [token], 1) for sequence, token in zip(listed, ids, strict=True)])
        except NotFiniteError as error:
            places = [f"sequences[{at}]" for at, each in enumerate(listed) if each._slot in error.slots]
            raise NotFiniteError(error.slots, f"of {' and '.join(places)}, the") from None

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
    ) -> Generation:
        """Yields tokens until an end token, which is not yielded, or `max_tokens`.

        Text goes through the model's chat template, if it has one, unless `raw`. Token ids go in as they are.
        Penalties that are not given are the checkpoint's; `generation_config` overrides any of its settings.
        A `draft`, which is a loaded model or an artifact's folder, and `prompt_lookup` change only the speed.
        So does `prompt_cache`, a file that keeps the prompt's cache for later prompts that start alike.
        An `image` is a path or a PIL image, or a list of those.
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
        images = list(image) if isinstance(image, list | tuple) else [] if image is None else [image]
        if images and (draft is not None or prompt_lookup or prompt_cache is not None):
            raise KVPassError(
                "--draft, --prompt-lookup and --prompt-cache go by token ids, so they take no --image"
            )
        ids = self._image_prompt_ids(prompt, images, raw) if images else self._prompt_ids(prompt, raw)
        answer = self._new_answer(ids, decoding, is_chat=isinstance(prompt, str) and not raw)
        if draft is not None and prompt_lookup:
            raise KVPassError("--draft and --prompt-lookup are two ways to draft; choose one")
        if draft is not None and not isinstance(draft, Model):
            draft = self._load_beside(file_path(draft, "--draft"))
        file = None if prompt_cache is None else file_path(prompt_cache, "--prompt-cache").absolute()
        tally = Tally()
        tokens = generate_tokens(self, answer, draft, prompt_lookup, file, tally)
        return Generation(tokens, tally)

    def close(self) -> None:
        self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files, self._manifest.text)

    @cached_property
    def _images(self) -> ImagePrompts:
        return ImagePrompts(self._files, self._tokenizer, self._engine)

    @property
    def _way_to_more_room(self) -> str:
        if self._interface.rope_switch == self.context:
            return "beyond that the model changes its RoPE table, which would spoil the cached keys"
        return "export with a larger --context"

    @cached_property
    def _store(self) -> CacheStore:
        return CacheStore(self._engine, self._manifest)

    @contextmanager
    def _using(self, *sequences: Sequence) -> Iterator[None]:
        with self._own_lock():
            self._check_open(sequences)
            yield

    def _own_lock(self) -> AbstractContextManager[Any]:
        if os.getpid() != self._process:
            raise KVPassError("the model's threads do not survive a fork; load it in this process")
        return self._lock

    def _check_open(self, sequences: Iterable[Sequence]) -> None:
        if not self._close_engine.alive:
            raise KVPassError("the model is closed")
        for each in sequences:
            if not isinstance(each, Sequence) or self._slots.get(each._slot) is not each:
                raise KVPassError("the sequence is closed, or belongs to another model")

    def _load_beside(self, folder: Path) -> "Model":
        """On this model's own GPUs, if they were chosen and it can use them."""
        other = read_manifest(folder)
        uris = (
            self._uris[: other.interface.devices] if other.target.name == self._manifest.target.name else []
        )
        return Model(folder, self._threads, uris)

    def _release(self, sequence: Sequence) -> None:
        with self._lock:
            if self._slots.get(sequence._slot) is sequence:
                del self._slots[sequence._slot]

    def _new_answer(self, prompt: list[int], decoding: Decoding, *, is_chat: bool) -> Answer:
        return Answer(prompt, decoding, self._tokenizer, self._interface.logit_count, is_chat=is_chat)

    def _new_batch(self) -> Batch:
        return Batch(self._shortest_window)

    def _token_ids(self, ids: Iterable[int]) -> list[int]:
        return token_ids(ids, self._interface.vocab_size)

    def _prompt_ids(self, prompt: str | Iterable[int], raw: bool) -> list[int]:
        if isinstance(prompt, str) and len(prompt) > _MOST_CHARACTERS_PER_TOKEN * self.context:
            raise KVPassError(
                f"the context of {self.context} tokens is full: the prompt has {len(prompt):,} characters; "
                + self._way_to_more_room
            )
        ids = self._token_ids(self._tokenizer.encode(prompt, raw=raw) if isinstance(prompt, str) else prompt)
        with self._using():
            self._check_room(0, len(ids))
        return ids

    def _image_prompt_ids(self, prompt: object, images: list[Any], raw: bool) -> list[int]:
        if not isinstance(prompt, str):
            raise KVPassError("a prompt with an image must be text")
        with self._using():
            ids, tiles = self._images.process(prompt, images, raw)
            self._check_room(0, len(self._token_ids(ids)))
            return self._images.embed(ids, tiles)

    def _check_room(self, held: int, new: int) -> None:
        if held + new > self.context:
            raise KVPassError(
                f"the context of {self.context} tokens is full: {held} held and {new} more to add; "
                + self._way_to_more_room
            )

    def _append(self, runs: list[tuple[Sequence, list[int], int]], greedy: bool = False) -> np.ndarray:
        """Runs (sequence, new tokens, how many of their last logits are wanted) as one flat batch.

        Nothing changes unless all of it succeeds.
        """
        with self._own_lock():  # as `_using` does, whose generator would be felt in a small model's step
            self._check_open([sequence for sequence, _, _ in runs])
            for sequence, new, _ in runs:
                sequence._check_room(len(new))
            batch, rollbacks = self._new_batch(), [each._rollback_for(len(new)) for each, new, _ in runs]
            try:
                for sequence, new, wanted in runs:
                    sequence._join(batch, new, wanted)
                logits = self._run(batch, greedy)
            except BaseException as error:
                # After an overflow, any of them may have one that the failed chunk's checks did not see.
                for (sequence, _, _), roll_back in zip(runs, rollbacks, strict=True):
                    if roll_back:
                        roll_back()
                    elif isinstance(error, NotFiniteError):
                        sequence._scrub()
                raise
            for sequence, new, _ in runs:
                sequence._commit(new)
            return logits

    def _run(self, batch: Batch, greedy: bool = False) -> np.ndarray:
        return batch.run(self._engine, chunk_tokens(self._interface), greedy)


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, device: str | Iterable[str] | None = None
) -> Model:
    """Loads an artifact. `threads` is the total for all its CPU devices, and defaults to the host's cores.

    `device` is a GPU's URI, such as "cuda://0", or a list with one for each of the artifact's devices.
    """
    uris: list[Any] = [] if device is None else list(device) if isinstance(device, list | tuple) else [device]
    return Model(file_path(path, "the artifact"), threads, uris)
