"""The line that is logged for each request, and the Prometheus metrics. Neither holds a request's text."""

import logging
from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mlxglm.api.usage import Usage
from mlxglm.engine.engine import Engine

logger = logging.getLogger(__name__)

_POLLED_ROUTES = ("/health", "/stats", "/metrics")
_QUIET_ENDINGS = (".js", ".css", "/tokenize", "/detokenize", "/tokenizer_info")
_BUCKETS_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)
        self._requests = Counter("mlxglm_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "mlxglm_request_seconds", "Time to the last byte.", ["route"], registry=registry, buckets=_BUCKETS_SECONDS
        )

    def record(self, method: str, route: str, status: int, seconds: float, usage: Usage | None) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        line = f"{method} {route} {status} {seconds:.2f} s"
        if usage is not None:
            line += f", {usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.completion_tokens} out"
        is_quiet = route in _POLLED_ROUTES or route.startswith("/page/") or route.endswith(_QUIET_ENDINGS)
        logger.log(logging.DEBUG if is_quiet else logging.INFO, "%s", line)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        states = [sequence.state for sequence in self._engine.sequences()]
        for name, value in asdict(self._engine.totals()).items():
            yield CounterMetricFamily(
                f"mlxglm_{name}", f"The engine's {name.replace('_', ' ')} since it started.", value
            )
        yield GaugeMetricFamily("mlxglm_model_loaded", "1 while the model is in memory.", self._engine.is_loaded)
        threshold = self._engine.plan.settings.skip_below
        yield GaugeMetricFamily("mlxglm_skip_below", "The threshold for skipping experts. 0 is exact.", threshold)
        jobs = GaugeMetricFamily("mlxglm_jobs", "Sequences, by their state.", labels=["state"])
        for state in ("queued", "prefill", "decode"):
            jobs.add_metric([state], states.count(state))
        yield jobs
        pool, slab = self._engine.pool, self._engine.pool.slab
        division = GaugeMetricFamily("mlxglm_pool_bytes", "The memory pool, by its use.", labels=["use"])
        for use, nbytes in pool.division().items():
            division.add_metric([use], nbytes)
        yield division
        yield GaugeMetricFamily("mlxglm_expert_slots", "The expert cache's slots now.", slab.expert_slots)
        yield CounterMetricFamily("mlxglm_slab_blocks_allocated", "Blocks that the slab has taken.", slab.allocated)
        yield CounterMetricFamily("mlxglm_slab_blocks_freed", "Blocks that the slab has given up.", slab.freed)
