"""The gateway's Prometheus metrics."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from rrlab.serve.admission import Admission, ModeState
from rrlab.serve.request_log import LogRow

type TimeColumn = Literal["latency_ms", "ttft_ms", "queue_ms", "reload_ms"]

BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
HISTOGRAMS: dict[TimeColumn, tuple[str, str]] = {
    "latency_ms": ("rrlab_latency_seconds", "Time from arrival to the last token, of successful requests."),
    "ttft_ms": ("rrlab_ttft_seconds", "Time from arrival to the first token, of successful streamed requests."),
    "queue_ms": ("rrlab_queue_seconds", "Time waiting for capacity, of successful requests that waited."),
    "reload_ms": ("rrlab_reload_seconds", "Time waiting for a mode switch, of successful requests that waited."),
}
WARM_PATH_COLUMNS: tuple[TimeColumn, ...] = ("latency_ms", "ttft_ms")


class GatewayMetrics:
    """Counters and histograms of requests, and gauges that are read from `admission` at each scrape."""

    def __init__(self, admission: Admission, get_failed_reload_count: Callable[[], int]) -> None:
        self._admission = admission
        self._get_failed_reload_count = get_failed_reload_count
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        self._registry = registry
        self._invalid_requests = Counter(
            "rrlab_invalid_requests", "Requests refused before routing.", ["code"], registry=registry
        )
        self._lost_rows = Counter("rrlab_lost_log_rows", "Log rows that could not be written.", registry=registry)
        requests = Counter("rrlab_requests", "Requests by outcome.", ["mode", "path", "status"], registry=registry)
        # `labels` validates its arguments and takes a lock, so its results are cached off the request path.
        self._get_request_counter = cache(requests.labels)
        self._histogram_getters = {}
        for column, (name, description) in HISTOGRAMS.items():
            histogram = Histogram(name, description, ["mode", "path"], registry=registry, buckets=BUCKETS_S)
            self._histogram_getters[column] = cache(histogram.labels)

    def record_request(self, row: LogRow) -> None:
        """Count a finished request, and observe its times if it succeeded."""
        mode = row["mode"]
        path = row["path"]
        self._get_request_counter(mode, path, row["status"]).inc()
        if row["status"] != "ok":
            return
        columns = WARM_PATH_COLUMNS if path == "warm" else HISTOGRAMS
        for column in columns:
            duration_ms = row[column]
            if duration_ms:
                self._histogram_getters[column](mode, path).observe(duration_ms / 1000)

    def count_invalid_request(self, status_code: int) -> None:
        """Count a request that was refused with `status_code` before routing."""
        self._invalid_requests.labels(status_code).inc()

    def count_lost_row(self) -> None:
        """Count a log row that could not be written."""
        self._lost_rows.inc()

    def render_metrics(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges. This implements the collector protocol of prometheus_client."""
        admission = self._admission
        yield GaugeMetricFamily("rrlab_waiting_requests", "Requests in the queue.", len(admission.queue))
        yield GaugeMetricFamily("rrlab_reserved_bytes", "Weights, workspace and KV cache.", admission.reserved_bytes)
        yield GaugeMetricFamily("rrlab_limit_bytes", "The maximum that may be reserved.", admission.limit_bytes)
        yield GaugeMetricFamily(
            "rrlab_failed_reloads", "Failed reloads of the router file since startup.", self._get_failed_reload_count()
        )
        yield self._build_worker_gauge(
            "rrlab_worker_ready", "1 if the worker is resident and healthy.", lambda mode: mode.worker.status == "ready"
        )
        yield self._build_worker_gauge(
            "rrlab_worker_requests", "Requests in flight.", lambda mode: mode.in_flight_count
        )
        yield self._build_worker_gauge(
            "rrlab_worker_kv_bytes", "KV cache reserved for requests in flight.", lambda mode: mode.kv_bytes
        )

    def _build_worker_gauge(
        self, name: str, description: str, get_value: Callable[[ModeState], float]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(name, description, labels=["mode"])
        for mode in self._admission.modes.values():
            family.add_metric([mode.name], get_value(mode))
        return family
