"""Holds what surrounds the logits against transformers: prompt ids, end tokens and a greedy answer."""

from collections.abc import Callable
from typing import Any

import torch

from kvpass.artifact.chat_template import template_time_limit
from kvpass.artifact.generation_config import NOT_IMPLEMENTED
from kvpass.bench.comparison import Check
from kvpass.errors import KVPassError
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.text import TextFormat
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.model import Model
from kvpass.runtime.text.tokenizer import Tokenizer

_TEXTS = ["Why is the sky blue?", " two  spaces,\ta tab\n\nand 12345.67: naïve 日本語 🙂 "]
_CHATS = [
    [("user", _TEXTS[0])],
    [("system", "Be brief."), ("user", _TEXTS[1]), ("assistant", "It is."), ("user", "And at night?")],
]
_PROMPT_TOKENS, _ANSWER_TOKENS = 24, 16


def _ids_or_none(encode: Callable[..., list[int]], *arguments: Any) -> list[int] | None:
    """A template may refuse a chat, such as one with a system message."""
    try:
        with refusing("the tokenizer fails"):
            return encode(*arguments)
    except KVPassError:
        return None


def _expected_chat(text: TextFormat, chat: list[tuple[str, str]]) -> list[int]:
    messages = [
        {"role": role, "content": [{"type": "text", "text": said}] if text.in_parts else said}
        for role, said in chat
    ]
    with template_time_limit():
        prompt = text.tokenizer.apply_chat_template(
            messages, chat_template=text.template, tokenize=False, add_generation_prompt=True
        )
    needs_start = text.is_processors and not prompt.startswith(text.tokenizer.bos_token or "\0")
    return list(text.tokenizer(prompt, add_special_tokens=needs_start)["input_ids"])


def check_prompt_ids(own: Tokenizer, text: TextFormat) -> Check:
    def own_chat(chat: list[tuple[str, str]]) -> list[int]:
        return own.encode_chat([own.message(*each) for each in chat])

    texts = [*_TEXTS, f"a{text.tokenizer.eos_token or ''} b"]
    pairs = {
        f"the text {each!r}": (
            _ids_or_none(lambda said: own.encode(said, raw=True), each),
            _ids_or_none(text.encode, each),
        )
        for each in texts
    }
    for chat in _CHATS if text.template else _CHATS[:1]:
        expected = (
            _ids_or_none(_expected_chat, text, chat)
            if text.template
            else _ids_or_none(text.encode, chat[0][1])
        )
        pairs[f"a chat of {len(chat)} message{'s' * (len(chat) > 1)}"] = (
            _ids_or_none(own_chat, chat),
            expected,
        )
    for what, (ids, expected) in pairs.items():
        if ids != expected:
            return Check(
                f"for {what}, transformers has {expected!s:.200} and the artifact {ids!s:.200}", False
            )
    return Check(f"as transformers', in {len(pairs)} texts and chats", True)


def check_end_tokens(own: list[int], expected: list[int]) -> Check:
    if set(own) == set(expected):
        return Check("as the checkpoint's", True)
    return Check(f"the checkpoint has {expected!s:.200} and the artifact {own!s:.200}", False)


def check_greedy_answer(
    model: Model, reference: Any, generation: Any, ids: list[int], tolerance: float
) -> Check:
    """With the generation config. The answers may part where two scores are within `tolerance`."""
    prompt = ids[: min(_PROMPT_TOKENS, (len(ids) + 1) // 2)]
    count = max(min(_ANSWER_TOKENS, len(ids) - len(prompt)), 1)
    # Those that kvpass refuses by name, and stop strings, for which transformers wants the tokenizer.
    off = dict.fromkeys([*NOT_IMPLEMENTED, "stop_strings"])
    try:
        own = [token.id for token in model.generate(prompt, max_tokens=count, generation_config=off)]
    except NotFiniteError as error:
        return Check(str(error), False)
    ends = model.manifest.text.end_tokens
    settings = off | {
        "num_beams": 1,
        "do_sample": False,
        "num_return_sequences": 1,
        "cache_implementation": None,
    }
    with torch.no_grad(), refusing("transformers cannot generate with the model"):
        done = reference.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
            generation_config=generation,
            max_new_tokens=count,
            eos_token_id=ends or None,
            use_cache=False,
            output_scores=True,
            return_dict_in_generate=True,
            **settings,
        )
    for step, scores in enumerate(each[0] for each in done.scores):
        chosen = own[step : step + 1] or [each for each in ends if each < len(scores)]
        if int(scores.argmax()) not in chosen:
            gap = float(scores.max() - scores[chosen].max()) if chosen else float("inf")
            finding = f"as transformers' for {step} tokens, then one that scores {gap:.2g} less there"
            is_explained = gap <= tolerance
            return Check(finding + ", which the logits' error explains" * is_explained, is_explained)
    return Check(f"as transformers', for {len(done.scores)} tokens", True)
