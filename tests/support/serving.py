"""Servers on loopback: in a thread of this process, or as the command."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from kvpass.server.access import Access
from kvpass.server.listening import Server, bind, url_of
from kvpass.server.served import Served

NAME = "tiny"
HELLO = [{"role": "user", "content": "Well?"}]


class Connection:
    """The official client, and a plain one for what that would not send."""

    def __init__(self, url, key="none"):
        self.url, self.address = url, ("127.0.0.1", int(url.rpartition(":")[2]))
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=120, verify=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def chat(self, messages=HELLO, **keywords):
        return self.client.chat.completions.create(model=NAME, messages=messages, **keywords)

    def complete(self, prompt, **keywords):
        return self.client.completions.create(model=NAME, prompt=prompt, **keywords)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples)
        return {
            "/".join([each.name.removeprefix("kvpass_"), *each.labels.values()]): each.value
            for each in samples
        }

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 120
        while not wanted.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)
        return found


@contextmanager
def in_thread(model, max_queue=256, **access):
    server = Server(Served(model, [NAME]), Access(**access), max_queue)
    with bind("127.0.0.1", 0, may_be_public=False) as listener:
        listener.listen()
        connection = Connection(url_of(listener), access.get("api_key", "none"))
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            yield connection
        finally:
            connection.http.close()
            server.stop()
            thread.join()


@contextmanager
def as_command(artifact, *flags, program=(sys.executable, "-m", "kvpass"), **keywords):
    words = ["serve", artifact, "--port", 0, "--threads", 1, "--served-model-name", NAME, *flags]
    command = [*program, *map(str, words)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **keywords
    ) as process:
        try:
            line = next(each for each in process.stderr if each.startswith(("serving", "kvpass:")))
            yield process, Connection(re.search(r"http://[\d.:]+", line)[0])
        finally:
            process.kill()
