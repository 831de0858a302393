"""`manage.py cacheguard advise`."""

from cacheguard.operations.advice import Advice, advise
from cacheguard.operations.command.console import _plain, table
from cacheguard.operations.targets import runtime
from cacheguard.operations.units import duration


def run(limit: int, everything: bool) -> tuple[Advice, str]:
    """Return the advice, and the same as text."""
    found = advise(runtime(), 1000 if everything else limit)
    return found, _text(found)


def _text(found: Advice) -> str:
    parts = [found.summary]
    if found.queries:
        parts.append("Queries that cost the database most")
    for each in found.queries:
        lines = [
            f"{duration(each.seconds)}  {each.model}, {each.calls:,} times: {each.reason}",
            each.sql,
            *(f"Called from {line}" for line in each.callers),
            each.fix,
        ]
        parts.append("\n    ".join(map(_plain, lines)))
    if found.models:
        worth = (
            (
                each.model + " (forecast)" * each.is_forecast,
                *(
                    duration(each.saved_seconds),
                    each.saved_queries,
                    duration(each.added_seconds),
                    each.commits,
                ),
                "costs more than it saves" * each.costs_more,
            )
            for each in found.models
        )
        parts.append(table([("Model", "Time saved", "Queries", "Added to writes", "Commits", ""), *worth]))
    if found.writes:
        drops = ((w.write, ", ".join(w.callers), w.results, duration(w.seconds)) for w in found.writes)
        parts.append(table([("Writes that drop the most results", "From", "Reloads", "Time"), *drops], 2))
    return "\n\n".join(parts)
