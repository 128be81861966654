"""OpenVINO GenAI's continuous batching, behind as much of OpenAI's API as `clients.py` uses.

Usage: openvino_server.py MODEL THREADS SEQUENCES PORT. It runs in the peers' environment.
"""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai

_CACHE_GB = 2

requests: queue.SimpleQueue[tuple[dict[str, Any], queue.SimpleQueue[list[int]]]] = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pieces: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        requests.put((body, pieces))
        self.do_GET()
        total = 0
        while tokens := pieces.get():
            total += len(tokens)
            self._send({"choices": [{"text": str(tokens)}]})  # it is spared decoding them
        self._send({"usage": {"completion_tokens": total}})

    def _send(self, event: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments: Any) -> None:
        """It logs nothing."""


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main(model: str, threads: int, sequences: int, port: int) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_seqs, scheduler.cache_size = True, sequences, _CACHE_GB
    properties = {"INFERENCE_NUM_THREADS": threads}
    pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    threading.Thread(target=Server(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()
    running, numbers = [], count()
    while True:
        for _ in range(requests.qsize() or int(not running)):
            body, pieces = requests.get()
            config = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            ids = openvino.Tensor(np.array([body["prompt"]]))
            running.append((pipeline.add_request(next(numbers), ids, config), pieces))
        pipeline.step()
        for handle, pieces in list(running):
            while handle.can_read():
                if tokens := [token for each in handle.read().values() for token in each.generated_ids]:
                    pieces.put(tokens)
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                pieces.put([])
                running.remove((handle, pieces))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
