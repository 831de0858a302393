"""Under `cacheguard.testing.serving()`, the transaction around a test counts as no transaction."""

from cacheguard.databases import process
from cacheguard.databases.test_runner import tests
from cacheguard.schema.types import Connection


class TestCaseTransaction:
    """The cache may hold a test's uncommitted rows, so it has to forget them when they are rolled back."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # The savepoints made since the cache last saw the test's rows. None if it has never seen any.
        self._newer_savepoints: set[str] | None = None

    def is_innermost(self) -> bool:
        return tests.owns_transaction(self._connection)

    def note_commit(self) -> None:
        self._newer_savepoints = set()

    def note_savepoint(self, verb: str, text: str) -> None:
        if self._newer_savepoints is None or not tests.serving:
            return
        name = text.rsplit(maxsplit=1)[-1]
        if verb == "savepoint":
            self._newer_savepoints.add(name)
        elif verb == "rollback" and name not in self._newer_savepoints:
            process.current().forget_test_rows(self._connection)

    def note_rollback(self) -> None:
        if self._newer_savepoints is not None and tests.serving:
            process.current().forget_test_rows(self._connection)
        self._newer_savepoints = None
