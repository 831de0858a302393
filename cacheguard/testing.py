"""Under a test runner the cache stands aside, so that a suite sees the queries that it always saw."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from cacheguard.orm import process
from cacheguard.orm.tracker import tracker_of


@contextmanager
def serving() -> Iterator[None]:
    """Serve from the cache within a test, starting cold. Works as a decorator too.

    Transactions that are open on entry, such as `TestCase`'s, are taken for no transaction.
    """
    trackers = [tracker_of(each) for each in connections.all(initialized_only=True) if each.in_atomic_block]
    was_serving, depths = process.tests.serving, [tracker.test_depth for tracker in trackers]
    process.tests.serving = True
    process.reset()
    try:
        if process.current().runtime is None:
            raise ImproperlyConfigured(
                "serving() needs a cache whose BACKEND is cacheguard.backend.GuardedCache."
            )
        for tracker in trackers:
            tracker.test_depth = len(tracker.connection.atomic_blocks)
        yield
    finally:
        for tracker, depth in zip(trackers, depths, strict=True):
            tracker.test_depth = depth
        process.tests.serving = was_serving
        process.reset()
