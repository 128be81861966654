"""One system in a process of its own. It answers a line of JSON for each line that `rounds.py` sends."""

import ctypes
import json
import sys
import time
from functools import partial
from typing import Any

import numpy as np

# An untimed step before each round. On some virtual machines, mapped weights are slow at their first reading
# after a pause, which would count for more the fewer calls a round has.
WAKING = [100]


class Kvpass:
    def __init__(
        self,
        path: str,
        threads: int,
        sequences: int = 1,
        draft: str | None = None,
        prompt_lookup: bool = False,
    ) -> None:
        import kvpass

        self._load = partial(kvpass.load, path, threads=threads)
        self._model = self._load()
        self._drafting: dict[str, Any] = {
            "draft": draft and kvpass.load(draft, threads=threads),
            "prompt_lookup": prompt_lookup,
        }
        self._count = sequences
        self._held: list[Any] = []

    def extend(self, ids: list[int]) -> Any:
        """Of each sequence alike."""
        self._held = self._held or [self._model.new_sequence() for _ in range(self._count)]
        if len(ids) == 1:
            return self._model.step(self._held, ids * self._count)[0]
        return [sequence.extend(ids) for sequence in self._held][0]  # noqa: RUF015

    def check(self, ids: list[int]) -> Any:
        self._held = self._held or [self._model.new_sequence()]
        return self._held[0].extend(ids, all_logits=True)

    def truncate(self, keep: int) -> None:
        for sequence in self._held:
            sequence.truncate(keep)

    def forget_prompts(self) -> None:
        """Or later rounds would find theirs in the cache."""
        self._model.close()
        self._model, self._held = self._load(), []
        list(self._model.generate(WAKING, max_tokens=1))

    def generate(self, prompt: str, max_tokens: int) -> list[int]:
        return [token.id for token in self._model.generate(prompt, max_tokens=max_tokens, **self._drafting)]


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
    def __init__(self, path: str, threads: int, flash_attention: bool, ubatch: int = 512) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 4096, threads, threads
        settings.flash_attn_type, settings.n_ubatch = int(flash_attention), ubatch
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def extend(self, ids: list[int]) -> Any:
        tokens = (self._api.llama_token * len(ids))(*ids)
        if status := self._api.llama_decode(self._context, self._api.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), [self._vocabulary])

    def check(self, ids: list[int]) -> Any:
        tokens = (self._api.llama_token * len(ids))(*ids)
        batch, wanted = (
            self._api.llama_batch_get_one(tokens, len(ids)),
            (ctypes.c_int8 * len(ids))(*[1] * len(ids)),
        )
        batch.logits = wanted
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(
            self._api.llama_get_logits(self._context), [len(ids), self._vocabulary]
        ).copy()

    def truncate(self, keep: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, keep, -1)


class OnnxRuntime:
    def __init__(self, path: str, threads: int) -> None:
        import onnxruntime_genai as api

        config = api.Config(path)
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self._model = api.Model(config)
        settings = api.GeneratorParams(self._model)
        settings.set_search_options(max_length=4096)
        self._generator, self._length = api.Generator(self._model, settings), 0

    def extend(self, ids: list[int]) -> Any:
        self._generator.append_tokens(ids)
        self._length += len(ids)
        return self._generator.get_logits().ravel()

    def truncate(self, keep: int) -> None:
        if keep < self._length:
            self._generator.rewind_to(keep)
            self._length = keep


class OpenVino:
    """It takes whole prompts, gives tokens and not logits, and keeps its own times."""

    def __init__(self, path: str, threads: int) -> None:
        import openvino
        import openvino_genai

        self._inputs = lambda ids: openvino.Tensor(np.array([ids]))
        self._pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)
        self._prompt: list[int] = []

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        ids, is_prefill = request["ids"], request["do"] == "prefill"
        self._prompt = ids if is_prefill else self._prompt
        count = 1 if is_prefill else 1 + len(ids)
        self._pipeline.generate(self._inputs(WAKING), max_new_tokens=1)
        result = self._pipeline.generate(self._inputs(self._prompt), max_new_tokens=count, ignore_eos=True)
        times = result.perf_metrics
        milliseconds = times.get_ttft().mean if is_prefill else times.get_tpot().mean * len(ids)
        return {"tokens": len(ids), "seconds": milliseconds / 1000, "output": result.tokens[0][0]}


KINDS = {
    "kvpass": Kvpass,
    "transformers": Transformers,
    "llama.cpp": LlamaCpp,
    "onnx": OnnxRuntime,
    "openvino": OpenVino,
}


def main() -> None:
    kind, settings = sys.argv[1], json.loads(sys.argv[2])
    per_call, copies = settings.pop("per_call", 1), settings.get("sequences", 1)
    session = KINDS[kind](**settings)
    for request in map(json.loads, sys.stdin):
        if isinstance(session, OpenVino):
            print(json.dumps(session.answer(request)), flush=True)
            continue
        work, ids = request["do"], request.get("ids")
        if work == "generate":
            session.forget_prompts()
        else:
            session.truncate(depth := request.get("depth", 0))
            session.extend(WAKING)
            session.truncate(depth)
        start = time.perf_counter()
        if work == "generate":
            output = session.generate(request["prompt"], request["max_tokens"])
            tokens = len(output)
        elif work == "score":
            np.save(request["file"], session.check(ids))
            output, tokens = [], len(ids)
        elif work == "prefill":
            output, tokens = session.extend(ids), len(ids) * copies
        else:
            for at in range(0, len(ids), per_call):
                (session.extend if per_call == 1 else session.check)(ids[at : at + per_call])
            output, tokens = [], len(ids) * copies
        answer = {"tokens": tokens, "seconds": time.perf_counter() - start}
        print(json.dumps(answer | {"output": np.asarray(output).tolist()}), flush=True)


if __name__ == "__main__":
    main()
