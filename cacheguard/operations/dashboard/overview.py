"""Gathers what the dashboard's first page shows to one user."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from time import time
from urllib.parse import urlencode

from cachetools.func import ttl_cache
from django.contrib.admin import AdminSite
from django.http import HttpRequest

from cacheguard.core.errors import RedisAway
from cacheguard.core.stats import BUCKET_SECONDS
from cacheguard.operations import blocks, fleet, server
from cacheguard.operations.dashboard import charts
from cacheguard.operations.dashboard.visibility import RowName, visible_rows
from cacheguard.operations.health import health, why_not_served
from cacheguard.operations.targets import Refused, guarded_models, runtime

# The minutes that can be charted, and the seconds in each of their bars.
WINDOWS = {5: BUCKET_SECONDS, 15: BUCKET_SECONDS, 60: 6 * BUCKET_SECONDS}
MAX_CHARTED_MODELS = 10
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
    "queries_saved": "Saved",
    "misses": "Misses",
    "sentinel_hits": "Sentinel hits",
    "bypasses": "Bypasses",
    "lock_waits": "Lock waits",
    "invalidations": "Invalidations",
    "outside_writes": "From outside",
}

# The search walks thousands of keys, so a page that refreshes itself does not repeat it each time.
_largest = ttl_cache(maxsize=1, ttl=15)(server.largest)


@dataclass
class ModelCard:
    label: str
    not_served: str
    # The query string of its buttons. A table that is only tracked has none.
    target: str
    figures: fleet.Figures
    is_dormant: bool
    reads_chart: charts.Chart | None = None
    rows_chart: charts.Chart | None = None
    tiers: list[tuple[str, str, int]] = field(default_factory=list)
    measures: list[tuple[str, int, charts.Chart]] = field(default_factory=list)


@dataclass(frozen=True)
class ShownRow:
    """A row as one user may see it. A key that they may not see leaves `pk`, `url` and `target` empty."""

    model: str
    pk: str = ""
    url: str = ""
    target: str = ""


def overview(request: HttpRequest, site: AdminSite, minutes: int) -> dict[str, object]:
    try:
        here = runtime()
    except Refused as refused:
        return {"problems": [str(refused)]}
    step = WINDOWS[minutes]
    history: fleet.History = {}
    computed: fleet.History = {}
    slow_log = largest = None
    with suppress(RedisAway):
        history = fleet.history(here, minutes, step)
        computed = fleet.history(here, minutes, step, blocks=True)
        slow_log, largest = server.slow_log(here.link), _largest(here.link)
    now = health()
    cards = [_card(label, history.get(label, [])) for label in sorted({*guarded_models(), *history})]
    busy = sorted((card for card in cards if card.label in history), key=lambda card: -card.figures.reads)
    for card in busy[:MAX_CHARTED_MODELS]:
        _add_charts(card, history[card.label], step)
    overall = fleet.figures(fleet.total([bucket for buckets in history.values() for bucket in buckets]))
    pinned = [row for row in now.rows[MAX_READ_ROWS:] if row.pinned_by]
    rows = {
        RowName(r.database, r.model, r.pk): r for r in now.rows[:MAX_READ_ROWS] + pinned[:MAX_PINNED_ROWS]
    }
    values = largest.values if largest else []
    large = [RowName(value.database, value.what, value.pk) for value in values]
    visible = visible_rows(request, site, [*rows, *(name for name in large if name.pk)])
    return {
        "health": now,
        "problems": now.problems,
        "overall": overall,
        "queries_while_away": overall.bypasses_by_reason.get("redis away", 0),
        "blocks": blocks.busiest(computed),
        "busy": busy[:MAX_CHARTED_MODELS],
        "less_busy": busy[MAX_CHARTED_MODELS:],
        "quiet": [card for card in cards if card.label not in history],
        "rows": [(row, _shown(name, visible)) for name, row in rows.items()],
        "pins_left_out": len(pinned[MAX_PINNED_ROWS:]),
        "slow_log": slow_log,
        "largest": largest,
        "large_values": [(value, _shown(name, visible)) for value, name in zip(values, large, strict=True)],
    }


def _shown(name: RowName, visible: dict[RowName, str]) -> ShownRow:
    if name not in visible:
        return ShownRow(name.model)
    return ShownRow(name.model, name.pk, visible[name], urlencode(name._asdict()))


def _card(label: str, buckets: list[Counter[str]]) -> ModelCard:
    figures, is_dormant = fleet.figures(fleet.total(buckets)), any(each["dormant"] for each in buckets[-2:])
    if model := guarded_models().get(label):
        return ModelCard(label, why_not_served(model), urlencode({"model": label}), figures, is_dormant)
    return ModelCard(label, "", "", figures, is_dormant)


def _add_charts(card: ModelCard, buckets: list[Counter[str]], step: int) -> None:
    series = [fleet.figures(bucket) for bucket in buckets]
    seconds = [step] * (len(series) - 1) + [max(1, time() % step)]

    def rates(name: str) -> list[float]:
        return [getattr(each, name) / length for each, length in zip(series, seconds, strict=True)]

    card.reads_chart = charts.bars({name: rates(name) for name in TIERS})
    card.rows_chart = charts.bars({"row_reads": rates("row_reads")})
    card.tiers = [(name, title, getattr(card.figures, name)) for name, title in TIERS.items()]
    card.measures = [
        (title, getattr(card.figures, name), charts.bars({name: [getattr(each, name) for each in series]}))
        for name, title in MEASURES.items()
    ]
