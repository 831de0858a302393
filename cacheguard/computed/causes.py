"""Why a block ran, and was not reused. docs/computed.md explains each cause."""

from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """A value is a few fixed words, so that it can be a metric's label."""

    # These pass by themselves.
    FIRST_RUN = "first run"
    SECOND_RUN = "second run"
    CHANGED = "a read changed"
    EXPIRED = "expired"
    SAMPLE = "sample"
    SURROUNDINGS = "thread's state differs"
    OTHER_READS = "reads differ between runs"
    DIFFERS = "output differs between runs"
    NO_GAIN = "costs more than it saves"
    # What the block did. No block around it is kept either.
    WRITE = "write"
    LOCK = "lock"
    SQL = "SQL that can't be repeated"
    CACHE_CALL = "cache call that can't be repeated"
    THREAD = "another thread"
    FAILED_READ = "a read failed"
    UNCACHED = "the cache could not answer"
    STALE = "stale read"
    TOO_MANY_READS = "too many reads"
    # What the block was given, or gave.
    EXCEPTION = "exception"
    UNKEYABLE = "can't be keyed"
    CHANGES_INPUT = "changes its input"
    HIDDEN_REQUEST = "reads a request that it wasn't given"
    UNCOPYABLE = "result can't be copied"
    TOO_LARGE = "too large"
    STATUS = "status"
    STREAM = "streams"
    COOKIE = "sets a cookie"
    NO_STORE = "no-store"
    MISPLACED = "middleware is not first"


class Why(NamedTuple):
    cause: str
    # A name from the project's code, such as a model's or a variable's. Never a value.
    culprit: str = ""
    line: str = ""
