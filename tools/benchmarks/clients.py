"""Clients that stream completions from any server with OpenAI's API, and time each piece."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from systems import SystemFailedError


@dataclass(frozen=True)
class Timing:
    start: float
    arrivals: list[float]  # of the pieces of one answer

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.start

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def complete(port: int, prompt: list[int], tokens: int) -> Timing:
    """Greedy, and of exactly that many tokens."""
    settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    body = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}, **settings}
    connection, lines = http.client.HTTPConnection("127.0.0.1", port, timeout=600), []
    start = time.perf_counter()
    try:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        # They are parsed afterwards, as the clients share the cores with the server.
        lines = [(time.perf_counter(), line) for line in connection.getresponse() if line.strip()]
    except (OSError, http.client.HTTPException) as error:
        raise SystemFailedError(f"a request failed: {error}") from error
    finally:
        connection.close()
    events = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
    if [each["usage"]["completion_tokens"] for _, each in events if each.get("usage")][-1:] != [tokens]:
        raise SystemFailedError(f"an answer lacks its {tokens} tokens: {lines[-2:]!r:.400}")
    return Timing(start, [at for at, each in events if each.get("choices")][:tokens])  # llama.cpp adds one


def complete_all(
    port: int, prompts: list[list[int]], tokens: int, clients: int
) -> tuple[float, list[Timing]]:
    """Each client sends its next prompt when it has its answer. Gives the output tokens a second, too."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        timings = list(pool.map(lambda prompt: complete(port, prompt, tokens), prompts))
    return len(prompts) * tokens / (time.perf_counter() - start), timings
