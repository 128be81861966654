"""2,000 mixed requests from 64 clients, with hang-ups and bad input, on a pool that is too small for them."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import kvpass
from support.chat_formats import WEATHER
from support.serving import as_command

pytestmark = pytest.mark.full

CLIENTS, REQUESTS, ROUNDS, CASES = 64, 2000, 4, 150
SYSTEM = "Answer as the keeper of the bridge would, and count the sheep. " * 2
SCHEMA = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 99},
    "minItems": 2,
    "maxItems": 6,
}
BAD = [
    ({"temperature": -1}, "temperature must be"),
    ({"n": 999}, "less than or equal to 128"),
    ({"regex": "("}, "cannot be used"),
    ({"best_of": 2}, "does not support best_of"),
    ({"logit_bias": {"1": 1e9}}, "from -100 to 100"),
    ({"stop": [""]}, "not empty"),
]


def make_case(number):
    """The messages, and the keywords that both `generate` and the server take."""
    chance = random.Random(number)
    text = f"{number}: " + "".join(chance.choices("abcdefg ", k=chance.randrange(300)))
    messages = [{"role": "system", "content": SYSTEM}] * (number % 2) + [{"role": "user", "content": text}]
    extras = [
        {},
        {"temperature": 1, "top_p": 0.9, "seed": number},
        {"temperature": 1, "seed": number, "n": 3},
        {"json_schema": SCHEMA},
        {"stop": ["e", "A"], "frequency_penalty": 1},
        {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 300},
        {"cache_salt": str(number % 3)},
    ]
    return messages, {"max_tokens": chance.randrange(1, 90), "n": 1} | chance.choice(extras)


def answer_alone(model, messages, keywords):
    answers = model.generate(messages, **keywords)
    return [
        "".join(each.text for each in answer)
        + "".join(json.dumps(call.arguments, ensure_ascii=False) for call in answer.tool_calls)
        for answer in answers
    ]


def ask(server, messages, keywords, stream):
    result, texts = server.chat(messages, stream=stream, extra_body=keywords), [""] * keywords["n"]
    for choice in (each for chunk in (result if stream else [result]) for each in chunk.choices):
        message = choice.delta if stream else choice.message
        texts[choice.index] += (message.content or "") + "".join(
            each.function.arguments for each in message.tool_calls or []
        )
    return texts


def hang_up(server, messages, chance):
    """Within the body, just after it, or in the middle of the answer."""
    body = json.dumps(
        {"messages": messages, "stream": chance.random() < 0.5, "ignore_eos": True, "max_tokens": 400}
    )
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.create_connection(server.address) as client:
        is_whole = chance.random() < 0.8
        client.sendall(request.encode()[: None if is_whole else -9])
        for _ in range(chance.randrange(4) if is_whole and '"stream": true' in body else 0):
            client.recv(1024)


def test_every_client_gets_its_own_answer_or_a_clear_error(chatting):
    cases = list(map(make_case, range(CASES)))
    with kvpass.load(chatting, threads=1, context=1024) as model:
        expected, one_context = [answer_alone(model, *each) for each in cases], model.cache_bytes[0]

    def request(number):
        chance = random.Random(-number)
        messages, keywords = cases[case := chance.randrange(CASES)]
        kind = chance.choices(["whole", "stream", "hang-up", "bad", "long"], [35, 35, 15, 10, 5])[0]
        try:
            if kind == "hang-up":
                hang_up(server, messages, chance)
            elif kind in ("whole", "stream"):
                assert ask(server, messages, keywords, kind == "stream") == expected[case]
            else:
                fields, message = (
                    chance.choice(BAD) if kind == "bad" else ({}, "context of 1024 tokens is full")
                )
                with pytest.raises(openai.BadRequestError, match=message):
                    server.chat(messages * (1 if fields else 99), extra_body=fields)
        except openai.RateLimitError:
            return "refused"
        return kind

    flags = ["--context", 1024, "--cache-memory", one_context * 3 // 2, "--max-queue", 64]
    outcomes, memory = Counter(), []
    with as_command(chatting, *flags) as (process, server), ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(ROUNDS):
            outcomes.update(clients.map(request, range(first, REQUESTS, ROUNDS)))
            found = server.wait_for(answers_running=0, answers_waiting=0, cache_bytes_used=0)
            memory.append(found["process_resident_memory_bytes"])
        # No page and no place in the queue has leaked: one answer can have a whole context, and 80 can wait.
        assert (
            server.complete([1] * 1000, max_tokens=None, extra_body={"ignore_eos": True}).usage.total_tokens
            == 1024
        )
        assert len(server.complete("a", n=80, max_tokens=1).choices) == 80
        process.terminate()
        log = process.communicate(timeout=60)[1]
    print(outcomes, memory, found["preemptions_total"])  # for the report of a failure
    assert outcomes["whole"] + outcomes["stream"] > REQUESTS // 2 and found["preemptions_total"] > 10
    assert (process.returncode, log) == (0, "")
    assert "requests_total/500" not in found and found["requests_total/499"] > 100
    assert memory[-1] - memory[1] < 4 * 2**20
