"""Prometheus metrics. Importing this starts the counting; `MetricsView` serves it.

The counters are fed from the heartbeat's thread, so a read pays nothing for them. Every label's value is
a model's label, a block's name, a database's alias or a word from cacheguard's own source.
"""

import os
from collections.abc import Callable, Iterator, Mapping

from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections, transaction
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.crypto import constant_time_compare
from django.utils.decorators import classonlymethod
from django.views import View
from django.views.decorators.cache import never_cache

from cacheguard import signals
from cacheguard.databases.process import current
from cacheguard.operations.health import health
from cacheguard.operations.targets import VIEW, guarded_models

try:
    from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImproperlyConfigured('Metrics need: pip install "django-cacheguard[prometheus]"') from error

MULTIPROCESS = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Not the library's own registry, which a project may well serve to the public.
_counters = CollectorRegistry()


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"cacheguard_{name}", description, labels, registry=_counters)


READS = _counter("reads", "Reads of guarded models, by what answered them.", "model", "outcome")
BYPASSES = _counter("bypasses", "Reads that went past the cache, by reason.", "model", "reason")
SENTINELS = _counter("sentinel_hits", "Rows that the cache knew not to exist.", "model")
WAITS = _counter("waits", "Readers' waits for a fill, and writers' for leases.", "model", "kind")
INVALIDATIONS = _counter("invalidations", "Rows and whole tables invalidated.", "model", "scope")
RECORDED = _counter("recorded_writes", "Commits that could not lock in Redis.", "model")
DORMANT = _counter("dormant_writes", "Commits to a table that was dormant.", "model")
OUTSIDE = _counter("outside_writes", "Writes that the database's triggers reported.", "model")
RECIPES_OFF = _counter("recipes_off", "Recipes that differed from the query that Django built.", "model")
COMPUTED_HITS = _counter("computed_hits", "Pages, fragments and results that were reused.", "block")
COMPUTED_RUNS = _counter("computed_runs", "Computed blocks that ran, by reason.", "block", "reason")
COMPUTED_SAVED = _counter("computed_saved_seconds", "The time that reuse has saved.", "block")
BREAKER = _counter("breaker_changes", "Times that a process's breaker opened or closed.", "to")

_EVENTS: dict[str, tuple[Counter, *tuple[str, ...]]] = {
    **{each: (READS, each) for each in ("memory", "redis", "miss", "shared", "fallback", "bypass")},
    "sentinel": (SENTINELS,),
    "fill_wait": (WAITS, "fill"),
    "lease_wait": (WAITS, "lease"),
    "invalidated:row": (INVALIDATIONS, "row"),
    "invalidated:table": (INVALIDATIONS, "table"),
    "recorded": (RECORDED,),
    "dormant": (DORMANT,),
    "outside": (OUTSIDE,),
    "recipe_off": (RECIPES_OFF,),
}


@receiver(signals.counted)
def _count(counts: Mapping[tuple[str, str], int], **_: object) -> None:
    for (model, event), count in counts.items():
        name, _colon, reason = event.partition(":")
        if name == "hit":
            COMPUTED_HITS.labels(model).inc(count)
        elif name == "saved":
            COMPUTED_SAVED.labels(model).inc(count / 1e6)
        elif name == "run":
            COMPUTED_RUNS.labels(model, reason.partition("|")[0]).inc(count)
        elif name == "bypass":
            BYPASSES.labels(model, reason).inc(count)
        if known := _EVENTS.get("bypass" if name == "bypass" else event):
            counter, *labels = known
            counter.labels(model, *labels).inc(count)


@receiver([signals.breaker_opened, signals.breaker_closed])
def _count_breaker(signal: object, **_: object) -> None:
    BREAKER.labels("open" if signal is signals.breaker_opened else "closed").inc()


def _start_at_zero() -> None:
    """Prometheus sees no increase in a series that is born above zero."""
    _count({(model, event): 0 for model in guarded_models() for event in _EVENTS if event != "bypass"})
    for model in guarded_models():
        _count({(model, f"bypass:{reason}"): 0 for reason in ("redis away", "not audited")})
    for state in ("open", "closed"):
        BREAKER.labels(state)


def _gauge(name: str, description: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"cacheguard_{name}", description, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family


class Scrape(Collector):
    """The counters of this machine's workers, and gauges that are measured now."""

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        _start_at_zero()
        counters = MultiProcessCollector(None) if os.environ.get(MULTIPROCESS) else _counters  # type: ignore[no-untyped-call]
        yield from (each for each in counters.collect() if each.name.startswith("cacheguard_"))

    def _gauges(self) -> Iterator[Metric]:
        now = health()
        yield _gauge("redis_up", "Whether the scraped process reaches Redis.", "", {"": not now.breaker_open})
        for name, description, attribute in (
            ("audit_age_seconds", "Time since the fleet's latest audit began.", "audit_age"),
            ("audit_backlog", "Recorded writes that await an audit.", "backlog"),
        ):
            yield _gauge(
                name, description, "database", {d.alias: getattr(d, attribute) for d in now.databases}
            )
        unserved = {each.alias: len(each.tables) for each in now.databases}
        yield _gauge("unserved_tables", "Guarded tables that can't be served.", "database", unserved)
        if now.breaker_open:
            return
        yield _gauge(
            "hot_rows", "Rows that are hot across the fleet.", "", {"": sum(r.hot for r in now.rows)}
        )
        for name, description, attribute in (
            ("redis_memory_bytes", "Memory that Redis uses.", "used_memory"),
            ("redis_max_memory_bytes", "Redis's maxmemory, or 0.", "max_memory"),
        ):
            shards = {str(shard): getattr(each, attribute) for shard, each in enumerate(now.servers)}
            yield _gauge(name, description, "shard", shards)


def _has_siblings(request: HttpRequest) -> bool:
    """ASGI and Django's test client say "multiprocess" whatever the truth is."""
    is_told = isinstance(request, WSGIRequest) and not current().under_tests
    return is_told and bool(request.META.get("wsgi.multiprocess"))


class MetricsView(View):
    """Answers a scraper that bears `token`, and staff who may view the dashboard. Nobody else."""

    token: str | None = None

    @classonlymethod
    def as_view(cls, **options: object) -> Callable[..., HttpResponseBase]:  # noqa: N805
        view = never_cache(super().as_view(**options))
        view.login_required = False  # type: ignore[attr-defined]  # login_not_required() needs the auth app
        for alias in connections:  # a scrape has to work while a database is down
            view = transaction.non_atomic_requests(alias)(view)
        return view

    def get(self, request: HttpRequest) -> HttpResponse:
        if not self._admits(request):
            return HttpResponse(status=401, headers={"WWW-Authenticate": "Bearer"})
        if _has_siblings(request) and not os.environ.get(MULTIPROCESS):
            problem = (
                f"This server has several workers: set {MULTIPROCESS}, or each would report its own counts."
            )
            return HttpResponse(problem, status=500, content_type="text/plain")
        return HttpResponse(generate_latest(Scrape()), content_type=CONTENT_TYPE)

    def _admits(self, request: HttpRequest) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if self.token and scheme.lower() == "bearer" and constant_time_compare(token, self.token):
            return True
        is_staff = getattr(getattr(request, "user", None), "is_staff", False)
        return bool(is_staff and request.user.has_perm(VIEW))
