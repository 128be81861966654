"""`kvpass serve` under many clients, against the peers' servers; and under one, against the Python API."""

import http.client
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, groupby
from statistics import median
from typing import Any

import numpy as np
from clients import complete, complete_all
from conversions import gguf, openvino_ir, peers_python
from peers import GGUF_FORMATS, OPENVINO_FORMATS
from results import OWN, Results
from rounds import SETTLING_SECONDS, WITH_HUGE_PAGES, random_ids, ratio_of
from systems import HERE, SystemFailedError, artifact, weight_options

import kvpass

CLIENTS, REQUESTS, OWN_TOKENS, ANSWER_TOKENS, CONTEXT = 16, 32, 64, 128, 2048
WORKLOADS = {"no shared prompt": 0, "a shared system prompt": 1000}  # each with the tokens that it shares
_MAX_START_SECONDS, _TRIAL_SHARE = 600, 8
_SHORT_ROUNDS = 5  # of one client, for each round of many
_seeds = count(1)  # no prompt comes twice, as every server remembers them


@dataclass(frozen=True, eq=False)
class Server:
    engine: str
    setting: str
    command: list[Any]  # but for its last word, the port

    @property
    def name(self) -> str:
        return f"{self.engine} {self.setting}".strip()

    @property
    def kind(self) -> str:
        """Of its weights."""
        return self.setting.partition(",")[0]


def _peers(arguments: Namespace) -> Iterator[Server]:
    """Each with its prefix cache on."""
    model, threads = arguments.model, arguments.threads
    if arguments.llama_server:
        program, *choices = arguments.llama_server
        sizes = f"-t {threads} -tb {threads} -np {CLIENTS} -c {CLIENTS * CONTEXT} --host 127.0.0.1".split()
        for kind in GGUF_FORMATS[arguments.weights]:
            for flags in choices or ["-fa off", "-fa on", "-fa on --kv-unified"]:
                command = [program, "-m", gguf(model, kind), *sizes, *shlex.split(flags), "--port"]
                yield Server("llama.cpp", f"{kind}, {flags}", command)
    for kind in OPENVINO_FORMATS[arguments.weights] if "openvino" in arguments.peers else []:
        command = [peers_python(), HERE / "openvino_server.py", openvino_ir(model, kind), threads, CLIENTS]
        yield Server("OpenVINO", kind, command)


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def running(server: Server) -> Iterator[int]:
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = list(map(str, [*server.command, port]))
    environment = WITH_HUGE_PAGES if server.engine == "llama.cpp" else None
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + _MAX_START_SECONDS
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemFailedError(
                        f"{server.name} did not start:\n{log.read().decode(errors='replace')[-2000:]}"
                    )
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def _prompts(shared: int, number: int, own: int = OWN_TOKENS) -> list[list[int]]:
    return [random_ids(shared) + random_ids(own, next(_seeds)) for _ in range(number)]


def _warm_up(port: int, shared: int) -> None:
    """Puts the shared prompt in every slot's cache, as it would be after a while."""
    complete(port, _prompts(shared, 1, 4)[0], 2)
    complete_all(port, _prompts(shared, CLIENTS, 4), 2, CLIENTS)


def _round(port: int, shared: int, requests: int, share: int = 1) -> Results:
    """A trial has only a `share` of each prompt's own tokens, and of each answer."""
    time.sleep(SETTLING_SECONDS)
    prompts = _prompts(shared, requests, OWN_TOKENS // share)
    rate, timings = complete_all(port, prompts, ANSWER_TOKENS // share, CLIENTS)
    gaps = [gap for each in timings for gap in each.gaps]
    return {"rate": rate, "first token": [each.first_token for each in timings], "gaps": gaps}


def _fastest(stack: ExitStack, settings: list[Server], shared: int) -> tuple[Server, int]:
    """Of one engine's settings, in a short round. It is left running and warm, at the port that is given."""
    best: tuple[float, Server, int] | None = None
    winner = stack.enter_context(ExitStack())
    for server in settings:
        with ExitStack() as own:
            _warm_up(port := own.enter_context(running(server)), shared)
            rate = _round(port, shared, CLIENTS, _TRIAL_SHARE)["rate"]
            print(f"trial of {server.name}: {rate:.1f} tokens/s", flush=True)
            if best is None or rate > best[0]:
                best = (rate, server, port)
                winner.close()
                winner.push(own.pop_all())
    assert best is not None
    return best[1:]


def _many_clients(work: str, servers: list[Server], rounds: int) -> tuple[Results, list[Server]]:
    """And each engine's setting that was timed."""
    with ExitStack() as stack:
        ports = dict(
            _fastest(stack, list(settings), WORKLOADS[work])
            for _, settings in groupby(servers, lambda each: each.engine)
        )
        found: dict[str, list[Results]] = {each.name: [] for each in ports}
        for _ in range(rounds):
            for server, port in ports.items():
                found[server.name].append(_round(port, WORKLOADS[work], REQUESTS))
    results: Results = {}
    print(f"{f'{CLIENTS} clients, {work}':40}{'tokens/s':>9}{'first token, ms':>18}{'gaps, ms':>18}")
    print(" " * 49 + f"{'median':>9}{'p99':>9}" * 2)
    for name, each in found.items():
        row = results[name] = {"rates": [one["rate"] for one in each]}
        for what in ("first token", "gaps"):
            row[what] = np.percentile([value for one in each for value in one[what]], [50, 99]).tolist()
        times = "".join(f"{1000 * seconds:9.0f}" for seconds in row["first token"] + row["gaps"])
        print(f"  {name:38}{median(row['rates']):9.1f}{times}")
    if peers := [row["rates"] for name, row in results.items() if name != OWN]:
        print(f"  over the best peer; quartiles{ratio_of(results[OWN]['rates'], max(peers, key=median))}")
    return results, list(ports)


def _one_client(own: Server, folder: str, threads: int, rounds: int) -> Results:
    rates: dict[str, list[float]] = {"server": [], "Python API": []}
    with running(own) as port, kvpass.load(folder, threads=threads, context=CONTEXT) as model:
        for _ in range(1 + rounds):  # the first pages the weights in
            rates["server"].append(complete_all(port, _prompts(0, 1), ANSWER_TOKENS, 1)[0])
            prompt, start = _prompts(0, 1)[0], time.perf_counter()
            list(model.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0))
            rates["Python API"].append(ANSWER_TOKENS / (time.perf_counter() - start))
    rates = {name: each[1:] for name, each in rates.items()}
    print(f"one client, over the Python API; quartiles{ratio_of(*rates.values())}")
    return rates


def serving(arguments: Namespace) -> Results:
    folder, threads = artifact(arguments.model, **weight_options(arguments.weights)), arguments.threads
    flags = ["--threads", threads, "--context", CONTEXT, "--max-sequences", CLIENTS, "--no-api-key", "--port"]
    own = Server(OWN, "", [sys.executable, "-m", "kvpass", "serve", folder, *flags])
    peers = list(_peers(arguments))
    if arguments.prepare:
        return {}
    if not arguments.llama_server:
        print("llama.cpp is left out; give its program as --llama-server", file=sys.stderr)
    results, servers = {}, [own, *peers]
    for work in WORKLOADS:
        results[work], timed = _many_clients(work, servers, arguments.rounds)
        # A shared prompt changes only attention, and takes minutes to warm up, so the weights' format stays.
        formats = {(each.engine, each.kind) for each in timed}
        servers = [each for each in servers if (each.engine, each.kind) in formats]
    return results | {"one client": _one_client(own, folder, threads, arguments.rounds * _SHORT_ROUNDS)}
