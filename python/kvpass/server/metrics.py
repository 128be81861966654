"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvpass_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"kvpass_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"kvpass_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)

        self.requests = counter(
            "requests", "Requests for completions; 499 is a client that hung up.", "status"
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.cached_tokens = counter("cached_tokens", "Those of them that were in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens of answers.")
        self.preemptions = counter("preemptions", "Answers that gave their pages back, to run again later.")
        self.running = gauge("answers_running", "Answers that have a slot.")
        self.waiting = gauge("answers_waiting", "Answers that wait for a slot or for pages.")
        self.cache_bytes = gauge("cache_bytes", "The cache, on all devices together.")
        self.cache_bytes_used = gauge("cache_bytes_used", "The pages of it that answers hold.")
        self.first_token = histogram(
            "time_to_first_token", "From joining the queue to an answer's first token."
        )
        self.token_gap = histogram("inter_token_latency", "Between an answer's tokens.")

    def as_text(self) -> bytes:
        return bytes(generate_latest(self._registry))
