"""Why the cache gave no answer. None of these reaches a user."""

from cacheguard.reasons import Reason


class CodecError(ValueError):
    """A value that can't be encoded, or bytes that don't decode."""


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
    def __init__(self, reason: str = Reason.REDIS_AWAY) -> None:
        super().__init__(reason)


class Overloaded(Unserved):
    """The limit on rebuilds is reached, and the caller's policy is not to wait."""
