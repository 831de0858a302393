"""Why a query goes to the database. docs/queries.md explains each reason."""

from cacheguard.core.errors import Reason


class QueryReason(Reason):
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
    TOO_MANY_VALUES = "too many values"
    TOO_LARGE = "too large"
    # How a read under the model's policy was answered.
    MAX_STALE = "max_stale"
    DATABASE_DOWN = "database down"


def in_words(reason: str, culprit: str) -> str:
    """Return the reason together with what is at fault, such as "Now() is not deterministic"."""
    if not culprit:
        return reason
    is_predicate = reason in (QueryReason.NOT_DETERMINISTIC, QueryReason.UNKNOWN)
    return f"{culprit} is {reason}" if is_predicate else f"{reason}: {culprit}"
