"""The command's output for people."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from cacheguard.databases.migrating import grouped, some_of
from cacheguard.operations.blocks import BlockFigures
from cacheguard.operations.command.verification import Report
from cacheguard.operations.fleet import Figures, Row
from cacheguard.operations.health import Health
from cacheguard.operations.inspection import Inspection
from cacheguard.operations.server import Largest, SlowCommand
from cacheguard.operations.units import duration, percent, size

MAX_LINES = 6

_COLUMNS = {
    "Reads": "reads",
    "Misses": "misses",
    "Bypasses": "bypasses",
    "Sentinels": "sentinel_hits",
    "Saved": "queries_saved",
    "Waits": "lock_waits",
    "Invalidated": "invalidations",
    "Outside": "outside_writes",
}
_HOLDS = {
    "row": "the row",
    "sentinel": "the sentinel: no such row",
    "nothing": "nothing",
    "uncacheable": "a note that the row can't be cached",
    "outdated": "an outdated value, which is never served",
}


def _plain(text: str) -> str:
    """A primary key comes from any visitor's URL, and must not steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(lines: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """The first columns are aligned to the left, and the others to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else _plain(str(cell)) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if at < text_columns else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in cells
    )


def status(
    health: Health,
    switched_off: Mapping[str, str],
    models: Mapping[str, Figures],
    unserved: Mapping[str, str],
    blocks: Sequence[BlockFigures],
    slow_log: Sequence[SlowCommand] | None,
    largest: Largest | None,
    everything: bool,
) -> str:
    """The most important comes first. Without `everything`, it fits on a screen."""

    def top(head: Sequence[str], lines: Sequence[Sequence[object]], text_columns: int = 1) -> list[str]:
        shown = lines if everything else lines[:MAX_LINES]
        more = f"\n... and {len(lines) - len(shown):,} more. --all lists them." * (len(lines) > len(shown))
        return [table([head, *shown], text_columns) + more] if lines else []

    parts = [table(_health(health), 2)]
    if switched_off:
        parts.append("\n".join(f"Off: {name}: {why}" for name, why in switched_off.items()))
    by_reason = sorted(grouped(unserved).items(), key=lambda pair: -len(pair[1]))
    causes = [(some_of(labels, 2), why) for why, labels in by_reason]
    parts += top(("Not served", "Reason"), list(unserved.items()) if everything else causes, 2)
    lines = [
        [label, percent(each.hit_rate), percent(each.memory_share), *counts]
        for label, each in sorted(models.items(), key=lambda pair: -pair[1].reads)
        if any(counts := [getattr(each, name) for name in _COLUMNS.values()]) or everything
    ]
    parts += top(["Last hour", "Hits", "From memory", *_COLUMNS], lines)
    reasons = [(label, *pair) for label, m in models.items() for pair in m.bypasses_by_reason.items()]
    parts += top(("Bypasses", "Reason", "Reads"), sorted(reasons, key=lambda line: -line[2]), 2)
    if everything:
        parts += top(
            ("Output", "Ran most often for", "Calls", "Reused", "Saved"), list(map(_block, blocks)), 2
        )
    if slow_log and everything:
        slow = ((f"{e.at:%F %T} UTC", e.command, f"{e.milliseconds:.1f} ms") for e in slow_log)
        parts.append(table([("Slow log", "", ""), *slow], 2))
    if largest and largest.values and everything:
        title = "Largest values" + ("" if largest.complete else f" among {largest.examined:,} keys")
        parts.append(table([(title, ""), *((each.name, size(each.size)) for each in largest.values)]))
    return "\n\n".join(parts)


def _block(block: BlockFigures) -> Sequence[object]:
    cause = block.causes[0][1] if block.causes else ""
    return (
        f"{block.kind} {block.name}",
        cause,
        block.calls,
        percent(block.hit_rate),
        f"{block.seconds_saved:,.2f} s",
    )


def _health(health: Health) -> Iterator[tuple[str, str]]:
    yield "Breaker", f"open: {health.breaker_cause}" if health.breaker_open else "closed"
    yield from (("Redis", problem) for problem in health.redis_problems)
    for server in health.servers:
        limit = f"of {size(server.max_memory)}" if server.max_memory else "with no limit"
        memory = f"{size(server.used_memory)} {limit}, {server.eviction_policy}"
        yield f"Redis {server.version}", f"{memory}, {server.keys:,} keys, {server.evicted_keys:,} evicted"
    for each in health.databases:
        audit = "no audit known" if each.audit_age is None else f"audited {duration(each.audit_age)} ago"
        yield f"Database {each.alias}", each.problem or f"{audit}, backlog {each.backlog:,}"


def rows(found: Sequence[Row]) -> str:
    if not found:
        return "No row was read in the last minute, and none is pinned."
    lines = (
        (r.model, r.pk, r.database, "hot" if r.hot else "", r.pinned_by, r.reads, f"{r.rate:,.1f}")
        for r in found
    )
    return table([("Model", "Key", "Database", "Heat", "Pinned by", "Reads", "Per second"), *lines], 5)


def _deadlines(left: Sequence[float]) -> str:
    return f"{len(left)}, for up to {duration(max(left))}" if left else "none"


def inspection(found: Inspection) -> str:
    lines = [
        ("Row", f"{found.model} {found.pk}"),
        ("Redis key", found.key),
        ("Tier", found.tier),
        ("Holds", _HOLDS[found.holds] + (f" ({size(found.size)})" if found.size else "")),
    ]
    if found.refresh_in is not None:
        lines.append(("Refresh", f"in {duration(found.refresh_in)}" if found.refresh_in > 0 else "due"))
    if found.expires_in is not None:
        lines.append(("Expires", f"in {duration(found.expires_in)}, unless it is read"))
    lines += [
        ("Write locks", _deadlines(found.write_locks)),
        ("Table locks", _deadlines(found.table_locks)),
        ("Holders", _deadlines(found.holders)),
        ("Fill token", "granted" if found.has_fill_token else "none"),
        ("Variants", str(found.variants)),
        ("Pinned by", " and ".join(found.pinned_by) or "nobody"),
    ]
    return table(lines, 2)


def report(found: Report, skipped: Mapping[str, str]) -> str:
    lines = [f"Skipped {label}: {why}." for label, why in skipped.items()]
    if found.differences:
        lines.append(table(found.differences, 3))
    if more := found.differing - len(found.differences):
        lines.append(f"... and {more:,} more.")
    compared = ", ".join(f"{kind}: {count:,}" for kind, count in sorted(found.compared.items()))
    verdict = f"{'Repaired' if found.repaired else 'Differences'}: {found.differing:,}."
    lines.append(f"Compared {compared or 'nothing, as nothing is cached'}. {verdict}")
    if labels := ", ".join(found.results_not_compared):
        fate = "They were dropped." if found.repaired else "--repair drops them."
        lines.append(f"Not compared: results of {labels} that this process can't run again. {fate}")
    return "\n".join(lines)
