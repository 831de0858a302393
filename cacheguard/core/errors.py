"""Why the cache gave no answer. None of these reaches a user."""


class Unserved(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason


class Bypass(Unserved):
    """The read is not one for the cache: the caller asks the database as if there were none."""


class Contended(Unserved):
    """Many callers may be in this position at once, so they share their queries."""


class RedisAway(Contended):
    def __init__(self, reason: str = "redis away") -> None:
        super().__init__(reason)


class Overloaded(Unserved):
    """The limit on rebuilds is reached, and the caller's policy is not to wait."""
