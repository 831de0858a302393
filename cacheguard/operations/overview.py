# mypy: disable-error-code="type-arg"
"""All that the dashboard shows, for one user."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from time import time
from typing import Any
from urllib.parse import urlencode

from cachetools.func import ttl_cache
from django.contrib import admin
from django.contrib.admin.utils import quote
from django.db import Error, router
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse

from cacheguard.core.errors import RedisAway
from cacheguard.core.stats import BUCKET_SECONDS
from cacheguard.operations import charts, fleet, server
from cacheguard.operations.console import duration, percent
from cacheguard.operations.health import health, why_not_served
from cacheguard.operations.targets import Refused, guarded_models, parse_pk, runtime

# The minutes that can be charted, and the seconds in each of their bars.
WINDOWS = {5: BUCKET_SECONDS, 15: BUCKET_SECONDS, 60: 6 * BUCKET_SECONDS}
MAX_READ_ROWS = 8
MAX_PINNED_ROWS = 50

TIERS = {
    "memory": "Memory",
    "redis": "Redis",
    "shared": "Shared query",
    "misses": "Miss",
    "bypasses": "Bypass",
    "fallbacks": "Fallback",
}
MEASURES = {
    "queries_saved": "Queries saved",
    "misses": "Misses",
    "sentinel_hits": "Sentinel hits",
    "bypasses": "Bypasses",
    "lock_waits": "Lock waits",
    "invalidations": "Invalidations",
}

# The search walks thousands of keys, so a page that refreshes itself does not repeat it each time.
_largest = ttl_cache(maxsize=1, ttl=15)(server.largest)


def overview(request: HttpRequest, site: admin.AdminSite, minutes: int) -> dict[str, Any]:
    try:
        here = runtime()
    except Refused as refused:
        return {"problems": [str(refused)]}
    step = WINDOWS[minutes]
    history: fleet.History = {}
    slow_log = largest = None
    with suppress(RedisAway):
        history = fleet.history(here, minutes, step)
        slow_log, largest = server.slow_log(here.link), _largest(here.link)
    now = health()
    models = [_model(label, history.get(label), step) for label in sorted({*guarded_models(), *history})]
    overall = fleet.figures(fleet.total([bucket for buckets in history.values() for bucket in buckets]))
    return {
        "health": now,
        "problems": now.problems,
        "overall": overall,
        "hit_rate": percent(overall.hit_rate),
        "queries_while_away": overall.bypasses_by_reason.get("redis away", 0),
        "audits": [(d, None if d.audit_age is None else duration(d.audit_age)) for d in now.databases],
        "busy": sorted((m for m in models if "figures" in m), key=lambda m: -m["figures"].reads),
        "quiet": [model for model in models if "figures" not in model],
        "rows": _rows(request, site, now.rows),
        "slow_log": slow_log,
        "largest": largest,
    }


def _model(label: str, buckets: list[Counter[str]] | None, step: int) -> dict[str, Any]:
    model = guarded_models().get(label)
    shown: dict[str, Any] = {
        "label": label,
        "not_served": why_not_served(model) if model else "",
        "target": urlencode({"model": label}) if model else "",
    }
    if buckets is None:
        return shown
    series, summed = [fleet.figures(bucket) for bucket in buckets], fleet.figures(fleet.total(buckets))
    seconds = [step] * (len(series) - 1) + [max(1, time() % step)]
    rates = {
        name: [getattr(each, name) / length for each, length in zip(series, seconds, strict=True)]
        for name in TIERS
    }
    chart = charts.bars(rates)
    return shown | {
        "figures": summed,
        "hit_rate": percent(summed.hit_rate),
        "chart": chart,
        "middle": chart.top / 2,
        "tiers": [(name, title, getattr(summed, name)) for name, title in TIERS.items()],
        "measures": [
            (title, getattr(summed, name), charts.bars({name: [getattr(each, name) for each in series]}))
            for name, title in MEASURES.items()
        ],
    }


def _rows(request: HttpRequest, site: admin.AdminSite, rows: list[fleet.Row]) -> list[dict[str, Any]]:
    shown = rows[:MAX_READ_ROWS] + [row for row in rows[MAX_READ_ROWS:] if row.pinned_by][:MAX_PINNED_ROWS]
    links: dict[fleet.Row, str] = {}
    for label, model in guarded_models().items():
        own = [row for row in shown if (row.model, row.database) == (label, router.db_for_write(model))]
        if own and site.is_registered(model):
            with suppress(Error):  # the model's database may be down while the admin's is up
                links |= _links(request, site.get_model_admin(model), own)
    return [
        {
            "row": row,
            "url": links.get(row),
            "target": urlencode({"model": row.model, "pk": row.pk, "database": row.database}),
        }
        for row in shown
    ]


def _links(request: HttpRequest, pages: admin.ModelAdmin, rows: Sequence[fleet.Row]) -> dict[fleet.Row, str]:
    """To the rows that exist, and that this user may open."""
    if not pages.has_view_or_change_permission(request):
        return {}
    by_pk, links = {}, {}
    for row in rows:
        with suppress(Refused):
            by_pk[parse_pk(pages.model, row.pk)] = row
    view = f"{pages.admin_site.name}:{pages.opts.app_label}_{pages.opts.model_name}_change"
    # iterator() goes past the cache uncounted, so looking at the figures does not change them.
    for instance in pages.get_queryset(request).filter(pk__in=by_pk).iterator(chunk_size=100):
        if instance.pk in by_pk and pages.has_view_or_change_permission(request, instance):
            with suppress(NoReverseMatch):
                links[by_pk[instance.pk]] = reverse(view, args=[quote(instance.pk)])
    return links
