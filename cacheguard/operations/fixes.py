"""What to do about each reason for which a query went to the database."""

from cacheguard.reasons import Reason

MISS = "miss"

_SEE_STATUS = "The cache could not be used. `manage.py cacheguard status` says why, if that is still so."
_MEANT = "Nothing to do: this read has to see the database."

_FIXES: dict[str, str] = {
    MISS: "It is cached, and these calls were its misses.",
    Reason.NOT_SERVING: "Turn serving on for {culprit}.",
    Reason.UNGUARDED_TABLE: 'Guard {culprit} in CACHEGUARD["MODELS"].',
    Reason.NOT_A_KEY_LOOKUP: "Turn on `queries` for {model}.",
    Reason.NOT_LISTED: 'If {culprit} is no replica, list it in CACHEGUARD["DATABASES"].',
    Reason.NOT_DETERMINISTIC: "{culprit} is not deterministic. Pass its value from Python instead.",
    Reason.UNKNOWN: "{culprit} is not known to be deterministic. Use Django's own expressions instead.",
    Reason.RAW_SQL: "Write the raw SQL with Django's expressions.",
    Reason.UNSUPPORTED_QUERY: "The cache can't tell what this query depends on ({culprit}).",
    Reason.UNCACHED: "Take out uncached(), unless this read needs it.",
    Reason.TOO_MANY_VALUES: "Ask for fewer values at once.",
    Reason.TOO_LARGE: "Ask for fewer rows at once, or raise `max_rows` for {model}.",
    Reason.TOO_MANY_BYTES: "Ask for fewer rows at once, or leave large columns out with defer().",
    Reason.UNCACHEABLE_MODEL: "{culprit} can't be cached. `manage.py check` or the log says why.",
    Reason.NO_WRITE_DATABASE: "Let the router's db_for_write() answer, so that the primary is known.",
    Reason.NO_TRIGGERS: "Run `manage.py migrate`, which gives {culprit} its triggers.",
    Reason.SNAPSHOT: "Read outside the transaction, or use READ COMMITTED where the database has it.",
    Reason.UNCOMMITTED_READS: "Use READ COMMITTED for this connection.",
    Reason.SESSION_CHANGED: "The connection's role, schema or time zone had just been changed.",
    Reason.REWRITTEN: "An execute wrapper rewrites this SQL, so its rows can't be shared.",
    Reason.REDIS_FULL: "Give Redis more memory, or an eviction policy.",
    Reason.REBUILD_LIMIT: 'Warm the cache, or raise CACHEGUARD["MAX_REBUILDS"].',
    Reason.REBUILD_RATE: 'Warm the cache, or raise CACHEGUARD["REBUILD_RATE"].',
    Reason.SLOW_REBUILD: "Make the query faster, or raise `wait` for {model}.",
    Reason.UNSUPPORTED_VALUE: "A parameter or a column has a type that the cache can't store.",
    Reason.UNCACHEABLE_VALUE: (
        "The answer is over `max_rows` or `max_bytes` for {model}, or has a type that the cache can't store. "
        "Ask for less at once, or raise those limits."
    ),
    **dict.fromkeys(
        (Reason.WRITE_LOCK, Reason.CONCURRENT_WRITE),
        "Its rows were being written just then. If that is usual, {model} may not be worth guarding.",
    ),
    **dict.fromkeys(
        (
            *(Reason.REDIS_AWAY, Reason.NOT_AUDITED, Reason.PENDING_RECORDS),
            *(Reason.DATABASE, Reason.DATABASE_CHANGED, Reason.TABLE, Reason.SCHEMAS),
        ),
        _SEE_STATUS,
    ),
}


def fix_for(reason: str, model: str, culprit: str) -> str:
    """A reason that has no fix is the caller's own: the admin, a lock, or a transaction that has written."""
    if (reason, culprit) == (Reason.UNGUARDED_TABLE, "sessions.Session"):  # which "*" passes over
        return 'Set SESSION_ENGINE to "django.contrib.sessions.backends.cached_db".'
    return _FIXES.get(reason, _MEANT).format(model=model, culprit=culprit or model)
