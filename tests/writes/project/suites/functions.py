import pytest

from cacheguard.testing import serving
from tests.writes.project.store.models import Lamp
from tests.writes.project.suites.hits import create_and_rename


@pytest.fixture
def cache_on():
    with serving():
        yield


def test_a_fixture_before_the_database(cache_on, db):
    create_and_rename("fixture")


@serving()
@pytest.mark.django_db(transaction=True)
def test_a_decorator(django_assert_num_queries):
    create_and_rename("function")
    with django_assert_num_queries(0):
        Lamp.objects.get(pk=1)


@serving()
def test_the_database_stays_blocked():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        Lamp.objects.get(pk=1)
