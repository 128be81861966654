"""Limits, clients that hang up or stall, faults, and the end of the process."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kvpass.runtime.device.engine import Engine
from kvpass.runtime.text.answer import Answer
from kvpass.server.completions import MAX_BODY_BYTES
from support.serving import as_command

LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


def send(server, body, buffer=None, length=None):
    """A request whose response is not read."""
    data, client = json.dumps(body).encode(), socket.socket()
    if buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    client.connect(server.address)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
    )
    client.sendall(head.encode() + data)
    return client


@pytest.fixture
def steps(monkeypatch, serving):
    """The module takes a step only for each `release`."""
    allowed, run = threading.Semaphore(0), Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: allowed.acquire() and run(*given))
    yield allowed
    allowed.release(10**4)


def test_a_body_beyond_the_limit(server):
    with send(server, {}, length=MAX_BODY_BYTES + 1) as client:  # refused before it is sent
        assert client.recv(4096).startswith(b"HTTP/1.1 413")
    chunks = (b" " * 2**20 for _ in range(17))
    assert server.http.post("/v1/completions", content=chunks).json()["error"]["code"] == "request_too_large"


def test_large_bodies_have_a_limit_together(alone, serving, steps, monkeypatch):
    monkeypatch.setattr("kvpass.server.completions._MAX_HELD_BYTES", 2**18)
    server, padding = serving(alone), {"user": "a" * 2**18}
    with send(server, LONG | padding):
        steps.release()
        server.wait_for(answers_running=1)
        with pytest.raises(openai.RateLimitError, match="too many large requests"):
            server.complete("b", **padding)
    server.wait_for(**{"requests_total/499": 1})
    steps.release(10)
    assert server.complete("b", max_tokens=1, **padding).usage.completion_tokens == 1


def test_connections_that_bring_no_request_are_closed(alone, serving, steps, monkeypatch):
    server = serving(alone)
    monkeypatch.setattr("kvpass.server.listening._KEEP_ALIVE_SECONDS", 0.2)
    with send(server, {"prompt": "a", "max_tokens": 1}) as waiting:
        for start in (b"", b"GET /health HTTP/1.1\r\n"):
            with socket.create_connection(server.address, timeout=30) as client:
                client.sendall(start)
                assert client.recv(1) == b""
        steps.release()
        assert waiting.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_pages_and_the_queue(alone, serving, steps, stream):
    server = serving(alone, max_queue=1)
    with send(server, LONG | {"stream": stream, "n": 2}):
        steps.release(3)
        assert server.wait_for(generated_tokens_total=3, answers_running=1, answers_waiting=1)[
            "cache_bytes_used"
        ]
        with pytest.raises(openai.RateLimitError) as caught:
            server.complete("b")
        assert caught.value.response.headers["retry-after"] == "1"
    server.wait_for(**{"requests_total/499": 1})
    steps.release()  # the one that was under way
    server.wait_for(answers_running=0, answers_waiting=0, cache_bytes_used=0)
    steps.release(4)
    assert len(server.complete("b", n=2, max_tokens=2).choices) == 2
    with pytest.raises(openai.BadRequestError, match="holds at most 2"):
        server.complete("b", n=3)


def test_clients_that_read_or_send_nothing_delay_nobody(alone, serving):
    server = serving(alone, max_queue=0)
    with send(server, {}, length=100), send(server, LONG | {"stream": True, "logprobs": 20}, buffer=1024):
        server.wait_for(generated_tokens_total=2000, answers_running=0, cache_bytes_used=0)
        assert server.complete("b", max_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_fails_one_request_and_is_logged_without_its_text(
    alone, serving, monkeypatch, caplog, stream
):
    server, choose = serving(alone), Answer.choose
    expected = server.complete("good").choices[0].text

    def failing(answer, row):
        if len(answer.prompt) == 7:
            raise ValueError("".join(["pri", "vate"]))
        return choose(answer, row)

    monkeypatch.setattr(Answer, "choose", failing)
    with pytest.raises(openai.APIError) as caught:
        list(server.complete("private", stream=stream))
    assert caught.value.type == "server_error" and server.complete("good").choices[0].text == expected
    assert "ValueError" in caplog.text and "private" not in caplog.text


def test_a_module_that_keeps_failing_fails_its_requests(alone, serving, monkeypatch):
    server = serving(alone)
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(Engine, "run", lambda *_: 1 / 0)
        server.complete("a")
    assert server.complete("a").choices and server.metrics()["cache_bytes_used"] == 0


def test_sigterm_lets_answers_finish_and_no_prompt_is_logged(chatting):
    with as_command(chatting, "--prompt-lookup") as (process, server), ThreadPoolExecutor() as pool:
        with pytest.raises(openai.BadRequestError):
            server.complete("private", temperature=-1)
        keywords = {"max_tokens": 1000, "n": 3, "extra_body": {"ignore_eos": True}}
        stream = server.complete("private", stream=True, stream_options={"include_usage": True}, **keywords)
        whole = pool.submit(server.complete, "private", **keywords)
        while (found := server.metrics())["time_to_first_token_seconds_count"] < 6:
            pass
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == whole.result().usage.completion_tokens == 3000
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0 and "private" not in out + err
    assert found["cache_bytes"] == 16 * 2048 * 2 * 2 * 8 * 4  # 16 slots, though the export has one


def test_a_second_ctrl_c_ends_the_answers_quietly(chatting):
    def as_in_a_terminal():  # a background job inherits the signal ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with (
        as_command(chatting, preexec_fn=as_in_a_terminal) as (process, server),
        send(server, LONG | {"n": 128, "stream": True}),
    ):
        server.wait_for(answers_running=16)
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline().startswith("finishing 128 answers")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)
