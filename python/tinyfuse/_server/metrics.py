"""What /metrics gives to Prometheus."""

from __future__ import annotations

from collections.abc import Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .. import _core

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter(
            "requests", "That have ended; 499 if the client left", "status"
        )
        self.prompt = self._counter("prompt_tokens", "Of requests that were answered")
        self.cached = self._counter("cached_prompt_tokens", "Of those, found in the KV cache")
        self.generated = self._counter("generated_tokens", "For any request")
        self.guessed = self._counter("guessed_tokens", "For answers that have ended")
        self.kept = self._counter("kept_guesses", "Of those, the ones that the model chose")
        self.first_token = Histogram(
            "tinyfuse_time_to_first_token_seconds",
            "From a request's arrival",
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.queue = self._gauge("queue_length", "Answers that count against --max-queue")
        self.gpu_free = self._gauge("gpu_free_bytes", "Of its memory", "gpu")
        self._running = self._gauge("running", "Answers that are being generated", "replica")
        self._waiting = self._gauge("waiting", "Answers that wait for pages", "replica")
        self._pages = self._gauge("cache_pages", "Of the KV cache", "replica")
        self._free = self._gauge("cache_free_pages", "That no answer holds", "replica")

    def watch(self, replica: int, choices: Sized, streams: _core.Streams) -> None:
        self._running.labels(replica).set_function(lambda: max(len(choices) - streams.load()[0], 0))
        self._waiting.labels(replica).set_function(lambda: streams.load()[0])
        self._pages.labels(replica).set_function(lambda: streams.load()[1])
        self._free.labels(replica).set_function(lambda: streams.load()[2])

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tinyfuse_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"tinyfuse_{name}", meaning, labels, registry=self.registry)
