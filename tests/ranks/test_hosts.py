"""SmolLM2-360M on three ranks, each in a network namespace of the test's own and with only its files."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import transformers

from support.ranks import KVPASS, assert_ends, launch, on_separate_hosts, started, url_of_server
from support.texts import PASSAGE
from support.tiny_models import load_reference, reference_logits

pytestmark = pytest.mark.full

MODEL, RANKS, TIMEOUT = "HuggingFaceTB/SmolLM2-360M-Instruct", 3, 10
# The ranks share a kernel, so MPICH must be told not to share memory.
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "UCX_TLS": "self,tcp",
    "UCX_NET_DEVICES": "wire",
}
SESSION = """
import sys, numpy as np, kvpass
ids = np.load(sys.argv[2]).tolist()
with kvpass.load(sys.argv[1], threads=1, context=256) as model, model.new_sequence() as sequence:
    runs = [ids[:40], ids[40:56], *([token] for token in ids[56:])]
    np.save(sys.argv[3], np.concatenate([sequence.extend(run, all_logits=True) for run in runs]))
"""
# Prints each event of a long answer, and how the stream broke if it did.
CLIENT = """
import http.client, json, sys
connection = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"), timeout=200)
body = {"model": "smol", "prompt": "1, 2, 3, 4,", "max_tokens": 2000, "temperature": 0, "stream": True}
connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
try:
    response = connection.getresponse()
    while chunk := response.read1():
        print(chunk.decode().strip(), flush=True)
except (OSError, http.client.HTTPException) as error:
    print("broken:", type(error).__name__)
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Network:
    """A switch and its hosts. No cable leads anywhere else."""

    def __init__(self, stack):
        prefix = f"kvpass-{uuid.uuid4().hex[:8]}"
        self._switch, *self._hosts = names = [f"{prefix}-{each}" for each in ("switch", *range(RANKS))]
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this user cannot make network namespaces: {error.stderr}")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", self._switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for rank, host in enumerate(self._hosts):
            ip(
                "-n",
                host,
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                f"port{rank}",
                "netns",
                self._switch,
            )
            ip("-n", self._switch, "link", "set", f"port{rank}", "master", "switch", "up")
            ip("-n", host, "address", "add", f"192.0.2.{rank + 1}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", host, "link", "set", device, "up")

    def on(self, rank, *command):
        return ["ip", "netns", "exec", self._hosts[rank], *command]

    def bytes_sent(self, rank):
        return json.loads(ip("-n", self._hosts[rank], "-j", "-s", "link", "show", "wire"))[0]["stats64"][
            "tx"
        ]["bytes"]

    def cut_off(self, rank):
        """Its link stays up, so its packets just vanish."""
        ip("-n", self._switch, "link", "set", f"port{rank}", "nomaster")


@pytest.fixture
def network():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    with ExitStack() as stack:
        yield Network(stack)


@pytest.fixture
def hosts(network, compiled, tmp_path):
    return on_separate_hosts(compiled(MODEL, devices=RANKS, distributed=True), tmp_path)


def test_it_matches_over_tcp(network, hosts, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PASSAGE)[:64]
    np.save(files := tmp_path / "ids.npy", ids)
    session = [[sys.executable, "-c", SESSION, folder, files, tmp_path / "found.npy"] for folder in hosts]
    assert launch([network.on(rank, *each) for rank, each in enumerate(session)], **OVER_TCP)[0] == 0

    found, expected = np.load(tmp_path / "found.npy"), reference_logits(load_reference(MODEL), ids)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3)
    assert found.argmax(-1).tolist() == expected.argmax(-1).tolist()
    for rank in range(RANKS):  # at least its part of two sums in each of 31 layers
        assert network.bytes_sent(rank) > len(ids) * 62 * 960 * 4


@contextmanager
def amid_an_answer(network, hosts):
    flags = ["--port", 0, "--threads", 1, "--served-model-name", "smol", "--max-sequences", 1]
    commands = [network.on(rank, *KVPASS, "serve", folder, *flags) for rank, folder in enumerate(hosts)]
    with started(commands, KVPASS_RANK_TIMEOUT=str(TIMEOUT), **OVER_TCP) as job:
        command = network.on(0, sys.executable, "-c", CLIENT, url_of_server(job))
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            try:
                assert '"choices"' in client.stdout.readline()
                yield job, client
            finally:
                client.kill()


def test_a_rank_is_killed(network, hosts):
    with amid_an_answer(network, hosts) as (job, client):
        os.kill(job.ranks()[2], signal.SIGKILL)
        assert "BAD TERMINATION" in assert_ends(job, 3 * TIMEOUT)
        rest = client.stdout.read()
        assert "broken:" in rest or '"error"' in rest


def test_a_rank_is_cut_off(network, hosts):
    with amid_an_answer(network, hosts) as (job, client):
        network.cut_off(2)
        assert f"rank 2 has been silent for {TIMEOUT} s" in assert_ends(job, 3 * TIMEOUT)
        assert "rank 2 has been silent" in client.stdout.read()
