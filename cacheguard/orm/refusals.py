"""Why a caller, a connection or a table is not served. docs/queries.md explains each."""

from cacheguard.core.errors import Reason


class Refusal(Reason):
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
