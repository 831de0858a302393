"""Why the cache gave no answer. None of these reaches a user."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a read went to the database. Each layer lists its own reasons in a subclass.

    A value is a few fixed words, so it can be a metric's label.
    """


class CoreReason(Reason):
    REDIS_AWAY = "redis away"
    REDIS_FULL = "redis full"
    NOT_AUDITED = "not audited"
    WRITE_LOCK = "write lock"
    SLOW_REBUILD = "slow rebuild"
    CONCURRENT_WRITE = "concurrent write"
    REBUILD_LIMIT = "rebuild limit"
    REBUILD_RATE = "rebuild rate"
    UNCACHEABLE_VALUE = "uncacheable value"
    TOO_MANY_BYTES = "too many bytes"
    WRITTEN = "written in this transaction"
    HAS_WRITTEN = "transaction has written"


class Unserved(Exception):
    def __init__(self, reason: str, culprit: str = "") -> None:
        """`culprit` names what is at fault, such as a table or a function. It never holds a value."""
        self.reason = reason
        self.culprit = culprit


class Bypass(Unserved):
    """The read is not one for the cache: the caller asks the database as if there were none."""


class Contended(Unserved):
    """Many callers may be in this position at once, so they share their queries."""


class RedisAway(Contended):
    def __init__(self, reason: str = CoreReason.REDIS_AWAY) -> None:
        super().__init__(reason)


class Overloaded(Unserved):
    """The limit on rebuilds is reached, and the caller's policy is not to wait."""
