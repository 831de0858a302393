"""Turns the last hour's measurements into advice: what costs the database most, and what to do about it."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass
from time import time

from cacheguard.core.runtime import Runtime
from cacheguard.operations import fleet
from cacheguard.operations.fixes import MISS, fix_for
from cacheguard.operations.units import duration, percent
from cacheguard.profiling import samples
from cacheguard.profiling.samples import (
    CALLER,
    CALLS,
    DROPPED,
    FOLLOWED,
    MICROSECONDS,
    REFUSED,
    UNCHANGED,
    Select,
    Write,
)
from cacheguard.reasons import Reason

LIMIT = 10
CALLERS_SHOWN = 3

Selects = dict[Select, Counter[str]]
Writes = dict[str, Counter[str]]


@dataclass(frozen=True)
class CostlyQuery:
    model: str
    sql: str
    calls: int
    seconds: float
    reason: str
    culprit: str
    callers: list[str]
    fix: str
    # Where serving is switched off: the share of the calls that would have been hits.
    forecast: float | None


@dataclass(frozen=True)
class ModelWorth:
    model: str
    saved_queries: int
    # None if no query has been timed to estimate it by.
    saved_seconds: float | None
    commits: int
    added_seconds: float
    is_forecast: bool
    costs_more: bool


@dataclass(frozen=True)
class CostlyWrite:
    write: str
    # How many results had to be loaded again, and how long that took the database.
    results: int
    seconds: float
    callers: list[str]


@dataclass(frozen=True)
class Advice:
    summary: str
    database_queries: int
    database_seconds: float
    # How much of those the cache would have saved, had serving been switched on.
    forecast_queries: int
    forecast_seconds: float
    queries: list[CostlyQuery]
    models: list[ModelWorth]
    writes: list[CostlyWrite]


def advise(runtime: Runtime, limit: int = LIMIT) -> Advice:
    step = samples.BUCKET_SECONDS
    history = fleet.history(runtime, minutes=60, step=step)
    measured = samples.load(runtime, since=int(time()) - 3600 + step)
    selects = {each: n for each, n in measured.items() if isinstance(each, Select) and n[CALLS]}
    writes = {each.model: n for each, n in measured.items() if isinstance(each, Write)}
    hits = {label: fleet.figures(fleet.total(buckets)).queries_saved for label, buckets in history.items()}
    labels = {
        *writes,
        *filter(hits.get, hits),
        *(s.model for s in selects if s.reason in (MISS, Reason.NOT_SERVING)),
    }
    models = [_worth(label, hits.get(label, 0), selects, writes.get(label, Counter())) for label in labels]
    models.sort(key=lambda each: ((each.saved_seconds or 0) - each.added_seconds, each.model))
    costliest = heapq.nlargest(limit, selects, key=lambda select: selects[select][MICROSECONDS])
    spent, forecast = _sum(selects), _sum_of_forecasts(selects)
    return Advice(
        _summary(spent, forecast, models),
        *spent,
        *forecast,
        queries=[_costly_query(select, selects[select]) for select in costliest],
        models=models,
        writes=_costly_writes(selects, writes)[:limit],
    )


def _summary(spent: tuple[int, float], forecast: tuple[int, float], models: list[ModelWorth]) -> str:
    sentences = [f"In the last hour the database answered {spent[0]:,} queries in {duration(spent[1])}."]
    if served := [each for each in models if each.saved_queries and not each.is_forecast]:
        count, seconds = sum(m.saved_queries for m in served), sum(m.saved_seconds or 0 for m in served)
        estimate = f", which would have taken about {duration(seconds)}" if seconds else ""
        sentences.append(f"The cache answered another {count:,}{estimate}.")
    if any(each.is_forecast for each in models):
        share = f"{forecast[0]:,} of them ({percent(forecast[0] / spent[0])})"
        sentences.append(
            f"With serving on, the cache would have saved about {share}, or {duration(forecast[1])}."
        )
    if added := sum(each.added_seconds for each in models):
        sentences.append(f"Guarding added {duration(added)} to writes.")
    return " ".join(sentences)


def _sum(selects: Selects) -> tuple[int, float]:
    return sum(n[CALLS] for n in selects.values()), sum(n[MICROSECONDS] for n in selects.values()) / 1e6


def _sum_of_forecasts(selects: Selects) -> tuple[int, float]:
    shares = [(_forecast(select, counts) or 0, counts) for select, counts in selects.items()]
    calls = sum(share * counts[CALLS] for share, counts in shares)
    return round(calls), sum(share * counts[MICROSECONDS] for share, counts in shares) / 1e6


def _named(counts: Counter[str], prefix: str) -> Counter[str]:
    return Counter({name.removeprefix(prefix): n for name, n in counts.items() if name.startswith(prefix)})


def _lines(callers: Counter[str]) -> list[str]:
    return [line for line, _ in callers.most_common(CALLERS_SHOWN) if line]


def _forecast(select: Select, counts: Counter[str]) -> float | None:
    sampled = counts[FOLLOWED] + _named(counts, REFUSED).total()
    return counts[UNCHANGED] / sampled if select.reason == Reason.NOT_SERVING and sampled else None


def _costly_query(select: Select, counts: Counter[str]) -> CostlyQuery:
    reason, culprit, forecast = select.reason, select.culprit, _forecast(select, counts)
    refusals, drops = _named(counts, REFUSED), _named(counts, DROPPED)
    if refusals.total() > counts[FOLLOWED]:  # switching serving on would not be enough
        reason, _, culprit = refusals.most_common(1)[0][0].partition("\n")
    fix = fix_for(reason, select.model, culprit)
    if reason == Reason.NOT_SERVING and forecast is not None:
        fix += f" About {forecast:.0%} of these would be hits."
    if reason in (MISS, Reason.NOT_SERVING) and drops:
        part, count = drops.most_common(1)[0]
        fix += f" {_describe_write(part)} cause a miss in {count / counts[FOLLOWED]:.0%} of these calls."
    callers, seconds = _lines(_named(counts, CALLER)), counts[MICROSECONDS] / 1e6
    return CostlyQuery(
        select.model, select.sql, counts[CALLS], seconds, reason, culprit, callers, fix, forecast
    )


def _worth(label: str, hits: int, selects: Selects, writes: Counter[str]) -> ModelWorth:
    """A hit is taken to save what the model's misses took on average, or else what any query did."""
    own = {select: counts for select, counts in selects.items() if select.model == label}
    is_forecast = not hits and any(select.reason == Reason.NOT_SERVING for select in own)
    saved: float | None
    if is_forecast:
        hits, saved = _sum_of_forecasts(own)
    else:
        calls, seconds = _sum({s: counts for s, counts in own.items() if s.reason == MISS} or own or selects)
        saved = hits * seconds / calls if calls else None if hits else 0
    added = writes[MICROSECONDS] / 1e6
    return ModelWorth(
        label, hits, saved, writes[CALLS], added, is_forecast, saved is not None and added > saved
    )


def _costly_writes(selects: Selects, writes: Writes) -> list[CostlyWrite]:
    results: dict[str, float] = defaultdict(float)
    seconds: dict[str, float] = defaultdict(float)
    for counts in selects.values():
        sampled = counts[FOLLOWED] + _named(counts, REFUSED).total()
        for part, count in _named(counts, DROPPED).items():
            results[part] += count / sampled * counts[CALLS]
            seconds[part] += count / sampled * counts[MICROSECONDS] / 1e6
    committed = fleet.total(list(writes.values()))
    return [
        CostlyWrite(
            _describe_write(part), round(count), seconds[part], _lines(_named(committed, f"{CALLER}{part}\n"))
        )
        for part, count in sorted(results.items(), key=lambda item: -item[1])
    ]


def _describe_write(name: str) -> str:
    table, _, part = name.partition("\n")
    if part.startswith("column:"):
        return f"Updates of {table}.{part.removeprefix('column:')}"
    kinds = {"rows": "Inserts and deletes in", "columns": "Deletes, and updates of unknown columns, in"}
    return f"{kinds.get(part, 'Writes whose rows are not known in')} {table}"
