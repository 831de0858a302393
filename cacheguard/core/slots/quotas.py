"""Bounds the slots that a stranger's requests could add without end: sentinels and results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from cacheguard.conf import Project
from cacheguard.core.client.link import Call, Link
from cacheguard.core.clock import monotonic
from cacheguard.core.slots import scripts
from cacheguard.core.slots.scripts import BATCH
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, Source, milliseconds
from cacheguard.core.threads import Workers

QUOTA_PREFIX = "quota:"
_RESULTS, _MISSING = f"{QUOTA_PREFIX}results", f"{QUOTA_PREFIX}missing"
# A result that is read again makes way for a new one only after this long without a read.
HEAD_START = 3600.0
# Each result's reads are reported once in this time, and at most this many results are remembered for it.
REPORT_AFTER, MAX_REPORTED = 600.0, 20_000


class Quotas:
    def __init__(
        self, link: Link, project: Project, workers: Workers, drop: Callable[[Sequence[str]], object]
    ) -> None:
        """`drop` empties slots as a writer would, which is the only way to be rid of their holders."""
        self._link = link
        self._project = project
        self._workers = workers
        self._drop = drop
        self._reported: set[str] = set()
        self._reported_since = monotonic()

    def enrolment(self, source: Source, payloads: Mapping[str, bytes]) -> Call | None:
        """Return the call that counts these values against their quota. Its reply is for `evict`."""
        policy = source.policy
        if source.is_result:
            keys = [key for key, payload in payloads.items() if payload]
            quota, limit, life = _RESULTS, self._project.max_results, policy.expiry + policy.expiry_jitter
        else:
            keys = [key for key, payload in payloads.items() if payload.startswith((SENTINEL, UNCACHEABLE))]
            # Reads keep a sentinel alive, but only until its refresh, which enrols it again.
            life = policy.refresh_after + policy.missing_expiry + policy.missing_jitter
            quota, limit = _MISSING, self._project.max_missing
        names = [source.slot(key) for key in keys]
        return (scripts.ENROL, [quota], (limit, milliseconds(life), 0, *names)) if names else None

    def evict(self, source: Source, oldest: Sequence[bytes]) -> None:
        """Remove the slots that fell out of the source's quota. A worker does it, if one is free."""
        if oldest:
            job = partial(self._evict, [name.decode() for name in oldest], "all" if source.is_result else "")
            if not self._workers.submit(job):
                job()

    def _evict(self, names: Sequence[str], what: str) -> None:
        link = self._link
        size = 1 if link.sharded else BATCH
        calls = [(scripts.EVICT, names[at : at + size], [what]) for at in range(0, len(names), size)]
        if held := [key.decode().removeprefix(link.prefix) for keys in link.run_all(calls) for key in keys]:
            self._drop(held)

    def protect(self, results: Iterable[str]) -> None:
        """Put results that were read again behind those that never were."""
        if monotonic() - self._reported_since > REPORT_AFTER or len(self._reported) > MAX_REPORTED:
            self._reported, self._reported_since = set(), monotonic()
        if names := list(set(results) - self._reported):
            head_start = milliseconds(HEAD_START)
            batches = (names[at : at + BATCH] for at in range(0, len(names), BATCH))
            self._link.run_all([(scripts.ENROL, [_RESULTS], (0, 0, head_start, *each)) for each in batches])
            self._reported.update(names)
