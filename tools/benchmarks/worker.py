"""One system in a process of its own. It answers a line of JSON for each line that `compare.py` sends."""

import json
import sys
import time
from typing import Any, Protocol

import numpy as np

DECODE_STEPS = 32


class Session(Protocol):
    def extend(self, ids: list[int]) -> Any: ...

    def truncate(self, keep: int) -> None: ...


class Kvpass:
    def __init__(self, path: str, threads: int) -> None:
        import kvpass

        self._model = kvpass.load(path, threads=threads)
        sequence = self._model.new_sequence()
        self.extend, self.truncate = sequence.extend, sequence.truncate


class Transformers:
    def __init__(self, path: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.utils.logging.disable_progress_bar()
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self._cache = transformers.DynamicCache(config=self._model.config)

    def extend(self, ids: list[int]) -> Any:
        result = self._model(self._torch.tensor([ids]), cache=self._cache, logits_to_keep=1)
        return result.logits[0, -1].numpy()

    def truncate(self, keep: int) -> None:
        if extra := self._cache.get_seq_length() - keep:
            self._cache.crop(-extra)


class LlamaCpp:
    def __init__(self, path: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 4096, threads, threads
        settings.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def extend(self, ids: list[int]) -> Any:
        tokens = (self._api.llama_token * len(ids))(*ids)
        if status := self._api.llama_decode(self._context, self._api.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), [self._vocabulary])

    def truncate(self, keep: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, keep, -1)


def tokens_per_second(session: Session, ids: list[int], depth: int | None) -> float:
    """Of a prefill of `ids`; or, with `depth` tokens held, of decoding the next few."""
    session.truncate(depth or 0)
    runs = [ids] if depth is None else [[token] for token in ids[:DECODE_STEPS]]
    start = time.perf_counter()
    for run in runs:
        session.extend(run)
    return sum(map(len, runs)) / (time.perf_counter() - start)


def main() -> None:
    kind, settings = sys.argv[1], json.loads(sys.argv[2])
    session = {"kvpass": Kvpass, "transformers": Transformers, "llama.cpp": LlamaCpp}[kind](**settings)
    for request in map(json.loads, sys.stdin):
        if request["do"] == "fill":
            session.truncate(0)
            answer = session.extend(request["ids"]).tolist()
        else:
            answer = tokens_per_second(session, request["ids"], request["depth"])
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
