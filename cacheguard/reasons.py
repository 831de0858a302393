"""Why a read goes to the database. docs/queries.md explains each reason."""

from enum import StrEnum


class Reason(StrEnum):
    """A value is a few fixed words, so that it can be a metric's label."""

    # The caller asked for the database, or needs it.
    UNCACHED = "uncached"
    FOR_UPDATE = "select_for_update"
    FOR_A_WRITE = "read for a write"
    REFRESH = "refresh_from_db"
    VALIDATION = "validation"
    # The settings.
    NOT_SERVING = "not serving"
    NOT_A_KEY_LOOKUP = "not a key lookup"
    UNGUARDED_TABLE = "unguarded table"
    UNCACHEABLE_MODEL = "uncacheable model"
    SHORTCUT_OFF = "shortcut off"
    NOT_LISTED = "database not listed"
    NO_WRITE_DATABASE = "no database for writes"
    # The query.
    NOT_DETERMINISTIC = "not deterministic"
    UNKNOWN = "not known to be deterministic"
    RAW_SQL = "raw SQL"
    UNSUPPORTED_QUERY = "unsupported query"
    UNSUPPORTED_VALUE = "unsupported value"
    # Django answers these itself, with no rows or with an error.
    EMPTY = "empty query"
    INVALID = "invalid query"
    # The size of the answer.
    NEVER_REPEATS = "never repeats"
    TOO_MANY_VALUES = "too many values"
    TOO_LARGE = "too large"
    # The caller, its connection or a table.
    NO_CACHE = "no guarded cache"
    UNDER_TESTS = "under tests"
    TEST_WITHOUT_REDIS = "Redis was away when the test began"
    ASYNC = "async context"
    BROKEN_TRANSACTION = "broken transaction"
    SNAPSHOT = "snapshot transaction"
    HOLDS_LOCK = "holds a lock"
    UNSEEN_WRITE = "transaction has unseen writes"
    ADMIN = "admin"
    PENDING_RECORDS = "pending records"
    SESSION_CHANGED = "session changed"
    UNCOMMITTED_READS = "uncommitted reads"
    REWRITTEN = "SQL rewritten"
    DATABASE = "uncacheable database"
    DATABASE_CHANGED = "database changed"
    TABLE = "uncacheable table"
    NO_TRIGGERS = "no triggers"
    SCHEMAS = "schemas without KEY_FUNCTION"
    # Redis, and other readers and writers.
    REDIS_AWAY = "redis away"
    REDIS_FULL = "redis full"
    NEW_PRIMARY = "new primary"
    NOT_AUDITED = "not audited"
    WRITE_LOCK = "write lock"
    DORMANT = "dormant table"
    SLOW_REBUILD = "slow rebuild"
    CONCURRENT_WRITE = "concurrent write"
    REBUILD_LIMIT = "rebuild limit"
    REBUILD_RATE = "rebuild rate"
    UNCACHEABLE_VALUE = "uncacheable value"
    TOO_MANY_BYTES = "too many bytes"
    WRITTEN = "written in this transaction"
    HAS_WRITTEN = "transaction has written"
    # How a read under the model's policy was answered.
    MAX_STALE = "max_stale"
    DATABASE_DOWN = "database down"


def in_words(reason: str, culprit: str) -> str:
    """Return the reason together with what is at fault, such as "Now() is not deterministic"."""
    if not culprit:
        return reason
    is_predicate = reason in (Reason.NOT_DETERMINISTIC, Reason.UNKNOWN)
    return f"{culprit} is {reason}" if is_predicate else f"{reason}: {culprit}"
