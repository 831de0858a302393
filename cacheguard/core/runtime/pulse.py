"""One call of lua/pulse.lua: this process reports to the fleet, and hears from it."""

import math
from collections.abc import Collection, Sequence
from time import time
from typing import NamedTuple

from msgspec.msgpack import encode

from cacheguard.core.audit import Audit
from cacheguard.core.client.link import Link
from cacheguard.core.client.node import Command
from cacheguard.core.clock import monotonic
from cacheguard.core.hotkeys.heat import Heat, parse_ranking, sample
from cacheguard.core.hotkeys.pins import Pins
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.slots import scripts
from cacheguard.core.slots.quotas import Quotas
from cacheguard.core.stats import BALANCE, BUCKET_SECONDS, Stats, current_bucket

# Reads are ranked over this many periods of this many milliseconds. pulse.lua has the same figures.
PERIODS, PERIOD = 12, 5000


class _Report(NamedTuple):
    number: int
    reads: list[tuple[str, float]]
    counts: dict[int, list[tuple[str, int]]]


_NO_REPORT = _Report(0, [], {})


class Pulse:
    def __init__(
        self,
        link: Link,
        fleet: str,
        channel: str,
        local: LocalTier,
        heat: Heat,
        stats: Stats,
        pins: Pins,
        quotas: Quotas,
    ) -> None:
        self._link = link
        self._fleet = fleet
        self._channel = channel
        self._local = local
        self._heat = heat
        self._stats = stats
        self._pins = pins
        self._quotas = quotas
        # Redis's clock minus ours, in milliseconds. Never too high, so an audit is never dated too late.
        self._offset: float | None = None
        # The same, but never too low.
        self._high_offset = math.inf
        self._ranked = self._reports = 0
        self._reads: list[tuple[str, float]] = []
        self._has_traffic = False
        # It is sent again until Redis answers.
        self._report = _NO_REPORT

    @property
    def has_news(self) -> bool:
        return self._stats.has_unsent or self._report is not _NO_REPORT

    @property
    def is_due(self) -> bool:
        """Whether there is a reason to call Redis even without traffic."""
        return self.has_news or self._pins.exist

    def no_later_than(self, clock: int) -> float:
        """Return a time on Redis's clock as one on ours, erring towards the past."""
        return (clock - self._high_offset) / 1000

    def collect(self) -> None:
        """Gather what was counted since the last call, for the next report."""
        hits = self._local.sweep()
        self._quotas.note_reads(hits)
        reads = self._heat.turn(hits)
        for (source, _), count in reads.items():
            if source.fleet_name:
                self._stats.counts[source.label, "row_reads"] += count
        self._reads = sample(reads)
        self._has_traffic = bool(reads)
        self._stats.collect()

    def protect_results(self) -> None:
        self._quotas.keep_up(self._has_traffic)

    def send(self, audits: Sequence[Audit]) -> list[tuple[float, str]]:
        """Return for each database when its latest audit began, and our role in its audits, if any."""
        link = self._link
        if self._report is _NO_REPORT and (self._reads or self._stats.has_unsent):
            self._reports += 1
            self._report, self._reads = _Report(self._reports, self._reads, self._stats.take_unsent()), []
        number, reads, counts = self._report
        period = int(time() * 1000 if self._offset is None else monotonic() * 1000 + self._offset) // PERIOD
        dated = [
            (each.name, self._date(each.began), self._date(each.needed_after), each.ability)
            for each in audits
        ]
        told = (dated, period * PERIOD, number, reads, list(counts.values()), self._ranked, self._pins.due)
        with link.guarded():
            node = link.topology.node_for(link.key(self._fleet))
        asked = monotonic()
        call = (scripts.PULSE, self._names(period), [encode((self._channel, *told))])
        # Connections can outlive a failover and a fail-back, so each server is asked again who it is.
        (reply,) = link.run_all([call], identify=True)
        self._report = _NO_REPORT
        clock, replaced, audited, self._ranked, ranking, pins, tends = reply
        self._offset, self._high_offset = clock - monotonic() * 1000, clock - asked * 1000
        link.topology.settle(node, replaced=monotonic() - (clock - replaced) / 1000)
        if ranking:
            self._heat.hear(parse_ranking(ranking))
        self._pins.hear(exist=bool(pins), our_turn=bool(tends))
        return [(self.no_later_than(latest), role.decode()) for latest, role in audited]

    def balances(self, roots: Collection[str]) -> dict[str, dict[int, int]]:
        """Return what the fleet has reported for each table, in the current bucket and in the one before."""
        link, fields = self._link, [BALANCE + root for root in roots]
        buckets = [(latest := current_bucket()) - BUCKET_SECONDS, latest]
        commands: list[Command] = [
            ("HMGET", link.key(f"{self._fleet}:counts:{bucket}"), *fields) for bucket in buckets
        ]
        replies = dict(zip(buckets, link.pipeline(self._fleet, commands, repeatable=True), strict=True))
        return {
            root: {bucket: int(reply[at] or 0) for bucket, reply in replies.items() if type(reply) is list}
            for at, root in enumerate(roots)
        }

    def _date(self, moment: float) -> int:
        return 0 if self._offset is None or not moment else int(moment * 1000 + self._offset)

    def _names(self, period: int) -> list[str]:
        fleet = self._fleet
        return [
            fleet,
            self._pins.name,
            f"{fleet}:reported:{self._channel}",
            f"{fleet}:reads:total",
            *(f"{fleet}:reads:{period - age}" for age in range(PERIODS)),
            *(f"{fleet}:counts:{bucket}" for bucket in self._report.counts),
        ]
