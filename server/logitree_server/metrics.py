"""Prometheus metrics, and the log's line for each call."""

import logging
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logitree_server.host.catalog import Catalog
from logitree_server.host.model import Model
from logitree_server.host.names import first_of, qualified, steps_of

_log = logging.getLogger(__name__)

_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._registry = catalog, CollectorRegistry()
        self._latency = Histogram(
            "logitree_request_seconds",
            "From a call's start to its last byte",
            ["protocol", "route", "status"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def record(self, protocol: str, route: str, status: str, started: float) -> None:
        """`route` is one of ours, and never a caller's own text."""
        self._latency.labels(protocol, route, status).observe(seconds := time.monotonic() - started)
        fields = {
            "protocol": protocol,
            "route": route,
            "status": status,
            "seconds": round(seconds, 6),
        }
        _log.info("call", extra={"fields": fields})

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for model in _counted_once(self._catalog.models):
            for name, value in model.readings().items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"logitree_{name}", name.replace("_", " "), labels=["model"])
                families.setdefault(name, family).add_metric([model.name], value)
        return iter(families.values())


def _counted_once(models: Mapping[str, Model]) -> Iterator[Model]:
    """The first language model's `NAME.score_ids` only leads to `score_ids`, and so on."""
    first = first_of({name: model.config for name, model in models.items()})
    for name, model in models.items():
        if not (first and [qualified(first, x) for x in steps_of(model.config)] == [name]):
            yield model
