"""Turns the last hour's measurements into advice: the changes that would save most, and how much."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from time import time
from typing import Any

from cacheguard.computed.blocks import FIRST_CREDIT
from cacheguard.computed.causes import Cause
from cacheguard.computed.forecast.pages import TRACING_SHARE
from cacheguard.core.runtime import Runtime
from cacheguard.operations import fleet
from cacheguard.operations.fixes import fix_for, is_open
from cacheguard.operations.units import duration
from cacheguard.profiling import samples
from cacheguard.profiling.samples import (
    CALLER,
    CALLS,
    DROPPED,
    MICROSECONDS,
    MISS,
    OUTAGE,
    REFUSED,
    REPEATED,
    SAMPLED,
    SAVED,
    Commits,
    Need,
    PageViews,
    QueryShape,
    Remedy,
)
from cacheguard.reasons import Reason, in_words
from cacheguard.schema.tables import registry

# How many changes are shown at first, and how long any other list gets.
LIMIT, MAX_LISTED = 4, 50
PLACES_SHOWN = 3
# Fewer in an hour say nothing of what guarding a model is worth.
FEWEST_COMMITS = 10
# The samples of fewer are too small to go by.
FEW_QUERIES = 100_000
# A template that would save less of all pages' time is not worth a tag. Nor is a change worth making that
# would save no query, and less of the database's time.
LEAST_SHARE = 0.02
# A block that ran for one of these reasons has nothing wrong with it.
_PASSING = (Cause.FIRST_RUN, Cause.SECOND_RUN, Cause.CHANGED, Cause.EXPIRED, Cause.SAMPLE, Cause.UNCACHED)

Needs = frozenset[Need]
Shapes = Mapping[QueryShape, Counter[str]]


@dataclass
class _Saving:
    queries: float = 0
    seconds: float = 0
    # Lines of code or views, each with its part of the seconds.
    places: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Saving") -> None:
        self.queries += other.queries
        self.seconds += other.seconds
        self.places.update(other.places)


@dataclass(frozen=True)
class Suggestion:
    """Changes that have to be made together, with what they would have saved in the last hour."""

    action: str
    settings: dict[str, Any]
    paste: str
    queries: int
    seconds: float
    places: list[str]


@dataclass(frozen=True)
class Cost:
    """Time that went into a shape of query, output that is not reused, or the reloads after a write."""

    name: str
    # A template's runs are not counted, and a computed block's are not timed.
    calls: int | None
    seconds: float | None
    reason: str
    callers: list[str]
    sql: str = ""


@dataclass(frozen=True)
class Advice:
    summary: str
    database_queries: int
    database_seconds: float
    changes: list[Suggestion]
    templates: list[Cost]
    blocks: list[Cost]
    queries: list[Cost]
    writes: list[Cost]

    def costs(self) -> dict[str, list[Cost]]:
        """Return the lists that go with the changes, by their titles."""
        return {
            "Templates that might gain from {% computed %} around them, with an estimate": self.templates,
            "Output that can't be reused": self.blocks,
            "Queries that cost the database most": self.queries,
            "Writes that made results load again, with an estimate": self.writes,
        }


def advise(runtime: Runtime) -> Advice:
    step = samples.BUCKET_SECONDS
    history = fleet.history(runtime, minutes=60, step=step)
    hits = Counter({label: fleet.figures(fleet.total(each)).queries_saved for label, each in history.items()})
    measured = samples.load(runtime, since=int(time()) - 3600 + step)
    shapes = {each: n for each, n in measured.items() if isinstance(each, QueryShape) and n[CALLS]}
    commits = {each: n for each, n in measured.items() if isinstance(each, Commits)}
    pages = {each: n for each, n in measured.items() if isinstance(each, PageViews) and n[CALLS]}
    spent = fleet.total(list(shapes.values()))
    summary = f"In the last hour the database answered {spent[CALLS]:,} queries in {duration(_time(spent))}"
    summary += f", and the cache {hits.total():,}."
    if spent[CALLS] + hits.total() < FEW_QUERIES:
        summary += " That is little traffic, so savings can be several times too high or low."
    if outage := shapes.pop(OUTAGE, None):
        summary += f" {outage[CALLS]:,} went to the database while the cache was away."
    history = fleet.history(runtime, minutes=60, step=step, blocks=True)
    computed = {label.replace(":", " ", 1): fleet.total(buckets) for label, buckets in history.items()}
    savings = [
        *_forecasts({**shapes, **pages}),
        *_unguardings(commits, shapes, hits),
        *_losses(computed, pages),
    ]
    blocks = _costliest([*_unreusable_pages(pages), *_unreused_blocks(computed)])
    return Advice(
        summary,
        spent[CALLS],
        _time(spent),
        changes=[
            each
            for each in _suggestions(savings)
            if each.queries or each.seconds > LEAST_SHARE * _time(spent)
        ],
        templates=_costliest(list(_repeating_templates(pages))),
        # Somebody has asked for each fragment and function by name, so those come first.
        blocks=sorted(blocks, key=lambda cost: cost.name.startswith("page ")),
        queries=_costliest([_cost_of(shape, counts) for shape, counts in shapes.items()]),
        writes=_costliest(list(_reloads(shapes, fleet.total(list(commits.values()))))),
    )


def _time(counts: Counter[str]) -> float:
    return counts[MICROSECONDS] / 1e6


def _named(counts: Counter[str], prefix: str) -> Counter[str]:
    return Counter({name.removeprefix(prefix): n for name, n in counts.items() if name.startswith(prefix)})


def _shares(counts: Counter[str], prefix: str) -> Iterator[tuple[str, float]]:
    """Yield the sampled counts with this prefix, each as a share of the subject's calls."""
    for name, count in _named(counts, prefix).most_common():
        yield name, count / max(counts[SAMPLED], count, 1)


def _most(places: Counter[str]) -> list[str]:
    return [place for place, n in places.most_common() if place and n > 0][:PLACES_SHOWN]


def _costliest(costs: list[Cost]) -> list[Cost]:
    return sorted(costs, key=lambda each: (each.seconds or 0, each.calls or 0), reverse=True)[:MAX_LISTED]


def _forecasts(measured: Mapping[Any, Counter[str]]) -> Iterator[tuple[Needs, _Saving]]:
    for subject, counts in measured.items():
        is_page = isinstance(subject, PageViews)
        places = Counter([subject.view]) if is_page else _named(counts, CALLER)
        for name, share in _shares(counts, SAVED):
            if needs := samples.needs_in(name):
                parts = {
                    place: share * counts[MICROSECONDS] * n // places.total() for place, n in places.items()
                }
                yield (
                    needs,
                    _Saving(0 if is_page else share * counts[CALLS], share * _time(counts), Counter(parts)),
                )


def _unguardings(
    commits: Mapping[Commits, Counter[str]], shapes: Shapes, hits: Counter[str]
) -> Iterator[tuple[Needs, _Saving]]:
    """A commit gets cheaper only once none of the models that it writes is guarded."""
    added: dict[str, float] = defaultdict(float)
    for each, counts in commits.items():
        for label in each.models:
            added[label] += _time(counts) / len(each.models)
    tables = {model._meta.label: model._meta.db_table for model in registry().guarded}
    saved = {
        label: _saved_by_guarding(label, tables[label], shapes, hits) for label in added if label in tables
    }
    for each, counts in commits.items():
        is_wasted = all(label in saved and saved[label] < added[label] for label in each.models)
        if is_wasted and counts[CALLS] >= FEWEST_COMMITS:
            lost = sum(saved[label] / added[label] for label in each.models) / len(each.models)
            needs = frozenset(Need(Remedy.UNGUARD, label) for label in each.models)
            yield needs, _Saving(seconds=_time(counts) * (1 - lost))


def _saved_by_guarding(label: str, table: str, shapes: Shapes, hits: Counter[str]) -> float:
    """Count the hits of every model that joins its table too. A hit saves what an average query takes."""
    cached = {
        shape: counts
        for shape, counts in shapes.items()
        if shape.reason in (MISS, Reason.NOT_SERVING)
        and (f'"{table}"' in shape.sql or f"`{table}`" in shape.sql)
    }
    count = sum(hits[each] for each in {label, *(shape.model for shape in cached)})
    timed = fleet.total(list((cached or shapes).values()))
    if count and not timed[CALLS]:
        return float("inf")
    foreseen = sum(saving.seconds for _, saving in _forecasts(cached))
    return foreseen + count * _time(timed) / max(timed[CALLS], 1)


def _suggestions(savings: list[tuple[Needs, _Saving]]) -> list[Suggestion]:
    """Each saving is counted once: under the most valuable changes that include all that it needs."""
    by_needs: dict[Needs, _Saving] = defaultdict(_Saving)
    for needs, saving in savings:
        if still_open := frozenset(filter(is_open, needs)):
            by_needs[still_open].add(saving)
    found = []
    for needs in sorted(by_needs, key=lambda each: -by_needs[each].seconds):
        if needs in by_needs:
            total = _Saving()
            for part in [each for each in by_needs if each <= needs]:
                total.add(by_needs.pop(part))
            if total.seconds > 0:
                found.append(
                    Suggestion(*fix_for(needs), round(total.queries), total.seconds, _most(total.places))
                )
    return sorted(found, key=lambda each: -each.seconds)


def _cost_of(shape: QueryShape, counts: Counter[str]) -> Cost:
    """An obstacle that no change would remove says more than the first reason does."""
    lasting = (why for why, share in _shares(counts, REFUSED) if 2 * share > 1)
    reason = next(lasting, in_words(shape.reason, shape.culprit))
    return Cost(shape.model, counts[CALLS], _time(counts), reason, _most(_named(counts, CALLER)), shape.sql)


def _unreusable_pages(pages: Mapping[PageViews, Counter[str]]) -> Iterator[Cost]:
    for page, counts in pages.items():
        for name, calls in _named(counts, REFUSED).items():
            reason, _, line = name.partition("\n")
            if not reason.startswith((Cause.STATUS, *_PASSING)):
                refused = min(calls, counts[CALLS])  # a weighted sample may exceed them
                seconds = refused / counts[CALLS] * _time(counts)
                yield Cost(f"page {page.view}", refused, seconds, reason, [line] if line else [])


def _losses(
    blocks: Mapping[str, Counter[str]], pages: Mapping[PageViews, Counter[str]]
) -> Iterator[tuple[Needs, _Saving]]:
    """A loss within the first credit may be no more than warming up."""
    lost: dict[Need, float] = defaultdict(float)
    for name, counts in blocks.items():
        kind, _, view = name.partition(" ")
        need = Need(Remedy.NO_PAGES) if kind == "page" else Need(Remedy.UNCOMPUTE, name)
        lost[need] += (counts["lost"] - counts["saved"]) / 1e6
        if kind == "page" and (timed := pages.get(PageViews(view))):
            lost[need] += TRACING_SHARE * _named(counts, "run:").total() * _time(timed) / timed[CALLS]
    for need, seconds in lost.items():
        if seconds > FIRST_CREDIT:
            yield frozenset([need]), _Saving(seconds=seconds)


def _unreused_blocks(blocks: Mapping[str, Counter[str]]) -> Iterator[Cost]:
    for label, counts in blocks.items():
        lines: dict[str, Counter[str]] = defaultdict(Counter)
        for name, calls in _named(counts, "run:").items():
            cause, culprit, *_, line = name.split("|")
            if cause not in (Cause.STATUS, Cause.NO_GAIN, *_PASSING):
                lines[in_words(cause, culprit)][line] += calls
        for reason, own in lines.items():
            yield Cost(label, own.total(), None, reason, _most(own))


def _repeating_templates(pages: Mapping[PageViews, Counter[str]]) -> Iterator[Cost]:
    """These promise no saving, since only a real block finds out what it reads."""
    views: dict[str, Counter[str]] = defaultdict(Counter)
    doubts: dict[str, str] = {}
    for page, counts in pages.items():
        for name, saved in _named(counts, REPEATED).items():
            template, _, doubt = name.partition("\n")
            views[template][page.view] += min(saved, counts[MICROSECONDS])
            doubts[template] = max(doubts.get(template, ""), doubt, key=len)
    spent = sum(counts[MICROSECONDS] for counts in pages.values())
    for template, own in views.items():
        if own.total() > LEAST_SHARE * spent:
            yield Cost(template, None, own.total() / 1e6, doubts[template], _most(own))


def _reloads(shapes: Shapes, committed: Counter[str]) -> Iterator[Cost]:
    by_part: dict[str, _Saving] = defaultdict(_Saving)
    for counts in (counts for shape, counts in shapes.items() if shape.reason == MISS):
        for part, share in _shares(counts, DROPPED):
            by_part[part].add(_Saving(share * counts[CALLS], share * _time(counts)))
    for name, lost in by_part.items():
        table, _, part = name.partition("\n")
        kinds = {"rows": "inserts and deletes", "columns": "deletes, and updates of unknown columns"}
        kind = kinds.get(part, "drops of the whole table, as at a first start or by a write of unknown rows")
        reason = part.replace("column:", "updates of ") if part.startswith("column:") else kind
        yield Cost(
            table, round(lost.queries), lost.seconds, reason, _most(_named(committed, f"{CALLER}{name}\n"))
        )
