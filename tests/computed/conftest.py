import math

import pytest

from cacheguard import testing
from tests.computed import support
from tests.computed.support import give_credit
from tests.helpers import PATIENT


def pytest_itemcollected(item):
    """A test that is marked `once` has no database, unless it asks for one."""
    if not item.get_closest_marker("once"):
        item.add_marker(pytest.mark.django_db(transaction=True))


@pytest.fixture(autouse=True)
def site(settings, redis_server, long_trust, monkeypatch):
    """A site with the middleware, whose one view each test gives to `support.serve`."""
    settings.MIDDLEWARE = [support.PAGES, *settings.MIDDLEWARE]
    settings.ROOT_URLCONF = support.__name__
    settings.CACHEGUARD = PATIENT
    give_credit(monkeypatch, math.inf)  # or a slow machine would decide what is reused
    redis_server.client().flushall()
    with testing.serving():
        yield
    support.views.clear()
