"""Under a test runner the cache stands aside, so that a suite sees the queries that it always saw."""

from django.core.exceptions import ImproperlyConfigured
from django.test.utils import TestContextDecorator

from cacheguard.databases import process, test_runner


class serving(TestContextDecorator):  # noqa: N801
    """Serve from the cache within a test, starting cold.

    A context manager, and a decorator for a test or a `TestCase` class. The transaction that `TestCase` or
    pytest-django's `db` puts around a test is taken for no transaction.
    """

    def __init__(self) -> None:
        super().__init__()
        self._before: list[bool] = []

    def enable(self) -> None:
        self._before.append(test_runner.tests.serving)
        test_runner.tests.serving = True
        process.reset()
        try:
            if process.current().runtime is None:
                raise ImproperlyConfigured(f"serving() needs a cache whose BACKEND is {process.BACKEND}.")
        except BaseException:
            self.disable()
            raise

    def disable(self) -> None:
        test_runner.tests.serving = self._before.pop()
        process.reset()
