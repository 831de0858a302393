"""`manage.py cacheguard advise`."""

from collections.abc import Iterator, Sequence

from cacheguard.operations.advice import Advice, Cost, Suggestion, advise
from cacheguard.operations.command.console import table
from cacheguard.operations.targets import runtime
from cacheguard.operations.units import duration

# Of the templates and of the blocks, without --all.
OUTPUTS_SHOWN = 2


def run(limit: int, everything: bool) -> tuple[Advice, str]:
    """Return all of the advice, and as much of it as was asked for as text."""
    found = advise(runtime())
    changes = found.changes if everything else found.changes[:limit]
    lines = [found.summary, ""]
    for number, change in enumerate(changes, 1):
        lines += _change(number, change, places=None if everything else 1)
    if not changes:
        lines.append("No setting or change to a query would have saved anything worth having.")
    for title, costs in found.costs().items():
        is_output = costs is found.templates or costs is found.blocks
        lines += _costs(title, costs if everything else costs[: OUTPUTS_SHOWN * is_output], everything)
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


def _costs(title: str, costs: Sequence[Cost], in_full: bool) -> Iterator[str]:
    if costs:
        yield from ("", f"{title}:")
    for each in costs:
        figures = (
            duration(each.seconds) if each.seconds else "",
            f"{each.calls:,} times" if each.calls else "",
        )
        line = f"- {', '.join(filter(None, (each.name, *figures)))}" + f": {each.reason}" * bool(each.reason)
        if in_full:
            yield line
            yield from (f"    {text}" for text in (each.sql, *(f"from {at}" for at in each.callers)) if text)
        else:
            yield line + f", at {each.callers[0]}" if each.calls and each.callers else line
