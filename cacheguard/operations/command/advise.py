"""`manage.py cacheguard advise`."""

from collections.abc import Iterator, Sequence

from cacheguard.operations.advice import Advice, Cost, Suggestion, advise
from cacheguard.operations.command.console import table
from cacheguard.operations.targets import runtime
from cacheguard.operations.units import duration

BLOCKS_SHOWN = 2


def run(limit: int, everything: bool) -> tuple[Advice, str]:
    """Return all of the advice, and as much of it as was asked for as text."""
    found = advise(runtime())
    changes = found.changes if everything else found.changes[:limit]
    lines = [found.summary, ""]
    for number, change in enumerate(changes, 1):
        lines += _change(number, change, places=None if everything else 1)
    if not changes:
        lines.append("No change would have saved anything.")
    for title, costs in found.costs().items():
        lines += _costs(title, costs if everything else costs[: BLOCKS_SHOWN * (costs is found.blocks)])
    if not everything:
        more = len(found.changes) - len(changes)
        lines += ["", f"--all lists {f'{more:,} more, and ' * bool(more)}the costliest queries and writes."]
    return found, table([line] for line in lines)


def _change(number: int, change: Suggestion, places: int | None) -> Iterator[str]:
    yield f"{number}. {change.action}"
    if change.paste:
        yield f"     {change.paste}"
    queries = f" in {change.queries:,} queries" * bool(change.queries)
    where = f", most for {', '.join(change.places[:places])}" * bool(change.places)
    yield f"   Saves about {duration(change.seconds)}{queries}{where}."


def _costs(title: str, costs: Sequence[Cost]) -> Iterator[str]:
    if costs:
        yield from ("", f"{title}:")
    for each in costs:
        time = "" if each.seconds is None else f" in {duration(each.seconds)}"
        yield f"- {each.name}, {each.calls:,} times{time}: {each.reason}"
        yield from (f"    {line}" for line in (each.sql, *(f"from {line}" for line in each.callers)) if line)
