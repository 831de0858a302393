"""Counts events by model, for the dashboard and the metrics."""

from collections import Counter, defaultdict
from time import time

from cacheguard import signals

BUCKET_SECONDS = 10
HOUR = 3600
# In a bucket of counts, this and a table's root name its balance.
BALANCE = "="


def current_bucket() -> int:
    return int(time()) // BUCKET_SECONDS * BUCKET_SECONDS


class Stats:
    """An event is a read's tier ("memory", "redis", "miss", "shared", "fallback"), "bypass:<reason>", or
    one of "sentinel", "fill_wait", "lease_wait", "invalidated:row", "invalidated:table", "recorded",
    "dormant" and "row_reads", which counts each row of each read.
    """

    def __init__(self) -> None:
        # Since the process began. Readers add to it directly.
        self.counts: dict[tuple[str, str], int] = defaultdict(int)
        # By a table's root, since the last collection: what its hits have gained, less one for each commit.
        self.balance: dict[str, int] = defaultdict(int)
        self._collected: Counter[tuple[str, str]] = Counter()
        self._unsent: Counter[tuple[int, str]] = Counter()

    def collect(self) -> None:
        counts = Counter(self.counts.copy())
        new, self._collected = counts - self._collected, counts
        balance, self.balance = self.balance, defaultdict(int)
        if not (new or balance):
            return
        if new:
            signals.counted.send_robust(None, counts=dict(new))
        bucket = current_bucket()
        unsent = Counter({key: count for key, count in self._unsent.items() if key[0] > bucket - HOUR})
        unsent.update({(bucket, " ".join(key)): count for key, count in new.items()})
        unsent.update({(bucket, BALANCE + root): gain for root, gain in balance.copy().items()})
        self._unsent = unsent

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def take_unsent(self) -> dict[int, list[tuple[str, int]]]:
        """Return each bucket's ("<label> <event>", count). They wait up to an hour while Redis is away."""
        unsent, self._unsent = self._unsent, Counter()
        buckets = defaultdict(list)
        for (bucket, name), count in unsent.items():
            buckets[bucket].append((name, count))
        return buckets
