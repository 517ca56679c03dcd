"""What the service reports to Prometheus. No label comes from a request's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

BUCKETS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("ncf_requests", "Requests", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "ncf_request_seconds", "Latency", ["route"], buckets=BUCKETS, registry=registry
        )
        self.lists = Counter("ncf_lists", "Recommendation lists", ["source"], registry=registry)
        self.unlogged = Counter("ncf_unlogged_lists", "Lists that --log-lists lost", registry=registry)
        self.loads = Counter("ncf_loads", "Loads of a run and its files", ["result"], registry=registry)
        self.stale = Gauge("ncf_last_load_failed", "1 while a change is not served", registry=registry)
        self.age = Gauge("ncf_model_age_seconds", "Since the served run was written", registry=registry)
        # A series would otherwise appear at 1, and `increase()` would miss its first event.
        for result in ("served", "failed"):
            self.loads.labels(result)
        for source in ("model", "history", "cart", "popular"):
            self.lists.labels(source)
