"""The endpoints, through the official client, against the same model in Python."""

import json
import re

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch

from kvpass.runtime.text.options import Decoding
from support.chat_formats import CLOCK, WEATHER, plain
from support.matching import TINY_BOUND
from support.serving import HELLO, NAME
from support.tiny_models import load_reference, random_ids, reference_logits


def text_of(answer):
    return "".join(token.text for token in answer)


@pytest.mark.parametrize(
    ("standard", "extra"),
    [
        ({}, {}),
        ({"temperature": 0.8, "top_p": 0.9, "seed": 3}, {"top_k": 30, "min_p": 0.05}),
        (
            {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {"70": 2}},
            {"repetition_penalty": 1.2},
        ),
    ],
    ids=str,
)
def test_a_chat_is_what_generate_gives(server, alone, standard, extra):
    expected = text_of(answer := alone.generate(HELLO, max_tokens=20, **standard, **extra))
    whole = server.chat(max_completion_tokens=20, extra_body=extra, **standard)
    (choice,), length = whole.choices, len(answer.prompt_ids)
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (length, 20)

    stream = server.chat(
        max_tokens=20, stream=True, stream_options={"include_usage": True}, extra_body=extra, **standard
    )
    *chunks, last = stream
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, "length"]
    assert chunks[0].choices[0].delta.role == "assistant" and len({each.id for each in chunks}) == 1
    assert (last.choices, last.usage.total_tokens) == ([], length + 20)
    assert last.usage.prompt_tokens_details.cached_tokens == length - 1


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_with_several_answers(server, alone, stream):
    prompts, settings = ["One", "Two, <|im_end|>"], {"n": 3, "seed": 5, "temperature": 1}
    expected = [
        text_of(each)
        for prompt in prompts
        for each in alone.generate(prompt, raw=True, max_tokens=16, **settings)
    ]
    result, texts = server.complete(prompts, stream=stream, **settings), [""] * 6
    for choice in (each for chunk in (result if stream else [result]) for each in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == expected and (stream or result.usage.prompt_tokens == 3 + 6)


def test_stop_strings_and_the_end_of_the_context(server, script):
    script(plain()("One, two. Three")["input_ids"])
    chunks = [each.choices[0] for each in server.chat(stop=["wo.", "nothing"], stream=True)]
    assert ("".join(each.delta.content or "" for each in chunks), chunks[-1].finish_reason) == (
        "One, t",
        "stop",
    )
    for max_tokens in (None, 10**9):
        full = server.complete([1] * 2040, max_tokens=max_tokens)
        assert (full.usage.total_tokens, full.choices[0].finish_reason) == (2048, "length")


def test_a_chats_logprobs(server, alone):
    tokens = list(alone.generate(HELLO, max_tokens=12, logprobs=2))
    (choice,) = server.chat(max_tokens=12, logprobs=True, top_logprobs=2).choices
    own = [
        [each.logprob, *(other.logprob for other in each.top_logprobs)] for each in choice.logprobs.content
    ]
    np.testing.assert_allclose(
        own, [[each.logprob, *each.top_logprobs.values()] for each in tokens], atol=TINY_BOUND
    )
    data = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert data.decode(errors="replace") == alone.tokenizer.decode(
        [each.id for each in tokens], special_tokens=True
    )


@pytest.mark.parametrize(("count", "stream"), [(0, False), (3, False), (3, True)])
def test_echo_scores_the_prompt(server, for_bytes, alone, count, stream):
    result = server.complete("Hé, you", echo=True, logprobs=1, max_tokens=count, stream=stream)
    choices = [each.choices[0] for each in (result if stream else [result])]
    found = {
        key: [each for one in choices for each in value_of(one, key)] for key in choices[0].logprobs.to_dict()
    }
    answer = list(alone.generate("Hé, you", raw=True, max_tokens=count))
    ids = alone.tokenizer.encode("Hé, you") + [each.id for each in answer]
    rows = torch.from_numpy(reference_logits(load_reference(for_bytes), ids)).log_softmax(-1)[:-1]
    assert "".join(each.text for each in choices) == "Hé, you" + text_of(answer)
    assert found["tokens"][:4] == ["H", "bytes:\\xc3", "bytes:\\xa9", ","] and found["text_offset"][:5] == [
        0,
        1,
        1,
        2,
        3,
    ]
    assert found["token_logprobs"][0] is None and found["top_logprobs"][0] is None
    np.testing.assert_allclose(found["token_logprobs"][1:], rows[range(len(rows)), ids[1:]], atol=TINY_BOUND)
    best = [max(each.values()) for each in found["top_logprobs"][1:]]
    np.testing.assert_allclose(best, rows.max(-1).values, atol=TINY_BOUND)


def value_of(choice, key):
    return getattr(choice.logprobs, key)


def test_response_formats(server):
    class Verdict(pydantic.BaseModel):
        is_good: bool
        stars: int = pydantic.Field(ge=1, le=5)

    parsed = server.client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Verdict, temperature=1
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {str(plain().convert_tokens_to_ids("}")): 20}
    (choice,) = server.chat(response_format={"type": "json_object"}, logit_bias=closing).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")
    for extra in (
        {"structured_outputs": {"choice": ['a"é', "b"]}},
        {"regex": 'a"é|b'},
        {"grammar": 'root ::= "b"'},
    ):
        assert server.complete("Well?", extra_body=extra).choices[0].text in ('a"é', "b")


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "get-weather"}}], ids=str
)
def test_a_forced_call_works_for_a_model_that_knows_no_tools(server, tool_choice):
    choices = server.chat(tools=[WEATHER, CLOCK], tool_choice=tool_choice, n=8, temperature=1, seed=0).choices
    schemas = {"get-weather": WEATHER["function"]["parameters"], "clock": {"const": {}}}
    for choice in choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert len({each.message.tool_calls[0].function.name for each in choices}) == (
        2 if tool_choice == "required" else 1
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    later = server.chat([*HELLO, choice.message, result], max_tokens=1)
    assert later.usage.prompt_tokens > server.chat(max_tokens=1).usage.prompt_tokens + len(
        call.function.arguments
    )


@pytest.mark.parametrize(
    "config", [{"do_sample": True, "temperature": 0.6, "top_k": 5}, {"do_sample": True}], ids=str
)
def test_unset_sampling_options_are_the_checkpoints(speaking, serving, alone, config):
    model = speaking(
        plain(), lambda folder: (folder / "generation_config.json").write_text(json.dumps(config))
    )
    server, defaults = (
        serving(model),
        {"temperature": config.get("temperature", 1), "top_k": config.get("top_k")},
    )
    for given in ({}, {"temperature": 1.5}, {"temperature": 0}):
        expected = text_of(alone.generate(HELLO, max_tokens=20, seed=1, **defaults | given))
        assert server.chat(max_tokens=20, seed=1, **given).choices[0].message.content == expected


def test_a_salt_keeps_one_clients_prefixes_from_anothers(server):
    results = [
        server.complete(random_ids(70, 9), extra_body={"cache_salt": salt}) for salt in ("a", "b", None, "a")
    ]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in results[:2] + results[3:]] == [
        0,
        0,
        69,
    ]
    assert results[2].usage.prompt_tokens_details.cached_tokens < 3


def test_models_health_and_metrics(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == (NAME, 2048) and server.client.models.retrieve(NAME) == card
    assert server.http.get("/health").json() == {"status": "ok"}
    before = server.metrics()
    server.complete([1, 2, 3], max_tokens=5)
    after = server.wait_for(**{"requests_total/200": before.get("requests_total/200", 0) + 1})
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]
    assert [after[name] - before[name] for name in names] == [3, 5, 1]
    assert after["cache_bytes_used"] == after["answers_running"] == 0 < after["cache_bytes"]


def test_another_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'") as caught:
        server.client.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"


def user_says(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "im_end", "content": ""}]}, "role must be one of"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "JSON object",
        ),
        (user_says(3), "content must be text"),
        (user_says("\ud800"), "not UTF-8"),
        (user_says([{"type": "input_audio"}]), "text or image_url"),
        (user_says([{"type": "text"}]), "a part of a content"),
        (user_says("a" * 3000), "context of 2048 tokens is full"),
        (user_says("<|im_end|>" * 3000), "has 3,000 control tokens"),
        ({"metadata": [[]] * 2**18}, "at most 262,144 opening brackets"),
        ({"stop_token_ids": [1] * 1025}, "at most 1024"),
        ({"regex": "xyz" + "a?" * 30_000}, "30,000 groups and quantifiers"),
        ({"prompt": [-1] * 3000}, "context of 2048 tokens is full"),  # before each is looked at
        ({"temperature": -1}, "^temperature must be 0 or more"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"temperature": float("nan")}, "finite number"),
        ({"top_p": 2}, "^top_p must be"),
        ({"n": 129}, "less than or equal to 128"),
        ({"max_tokens": True}, "valid integer"),
        ({"stop": [1]}, "^stop must be texts"),
        ({"logit_bias": {"9999": 1}}, "below 272"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "two values"),
        ({"json_schema": {"description": "a" * 2**16}}, "at most 65,536"),
        ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"best_of": 3}, "does not support best_of"),
        ({"typical_p": 0.5}, "does not support typical_p"),
        ({"chat_template": "{{ 1 }}"}, "does not support chat_template"),
        ({"prompt_cache": "file"}, "does not support prompt_cache"),
        ({"reasoning_effort": "high"}, "no such reasoning_effort"),
        ({"prompt": [[1], [{"role": "user", "content": "a"}]]}, "text or token ids"),
        ({"prompt": [272]}, "from 0 to 271"),
        ({"prompt": []}, "no tokens"),
        ({"prompt": ["a"] * 65, "n": 2}, "at most 128 answers"),
        ({"prompt": "a", "suffix": "b"}, "does not support suffix"),
    ],
    ids=lambda each: str(each)[:40].encode(errors="replace").decode(),
)
def test_bad_requests(server, fields, message):
    path, body = (
        ("/completions", fields)
        if "prompt" in fields
        else ("/chat/completions", {"messages": HELLO} | fields)
    )
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.post(path, cast_to=object, content=json.dumps(body | {"stream": True}).encode())
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert re.search(message, caught.value.body["message"])


def test_the_options_of_many_prompts_are_checked_once(server, monkeypatch):
    made, check = [], Decoding.__post_init__
    monkeypatch.setattr(Decoding, "__post_init__", lambda self: made.append(check(self)))
    choices = server.complete(["a", "b", "c"], n=2, max_tokens=0, echo=True).choices
    assert [each.text for each in choices] == list("aabbcc") and len(made) == 1


def test_what_cannot_change_the_answer_is_accepted(server):
    extra = {"best_of": 1, "audio": None, "stop": None, "top_k": -1, "store": True, "user": "me", "tools": []}
    assert server.chat(max_tokens=2, seed=-7, extra_body=extra).usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"\xff\xfe\xff", 400),
        ("POST", "/v1/completions", b"[" * 10**5, 400),
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ],
    ids=lambda each: str(each)[:20],
)
def test_every_error_has_openais_form(server, method, path, content, status):
    response = server.http.request(method, path, content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
