"""Other packages' models, in two real processes: one with every model guarded, and one without cacheguard."""

import json
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import pytest

from tests.processes import Child
from tests.reads.packages import child


@contextmanager
def projects(database_server, **database):
    with ExitStack() as stack:
        both = [
            stack.enter_context(
                Child(
                    DJANGO_SETTINGS_MODULE="tests.reads.packages.settings",
                    PACKAGES_DATABASE=json.dumps(database_server.create(f"packages_{guarded}") | database),
                    PACKAGES_GUARDED=guarded,
                )
            )
            for guarded in ("guarded", "")
        ]
        in_both(both, child.prepare)
        yield both


def in_both(both, function, *args):
    for each in both:
        each.start(function, *args)
    return [each.result() for each in both]


def queries_of_right_answers(both, package):
    (answers, queries), (expected, plain_queries) = in_both(both, child.play, package)
    assert answers == expected
    assert plain_queries
    assert [each for each in expected if isinstance(each, tuple) and each[0].endswith("Error")] == []
    return queries


@pytest.fixture(scope="module")
def both(database_server):
    with projects(database_server) as both:
        yield both


@pytest.mark.once
@pytest.mark.parametrize("package", ["modeltranslation", "money", "polymorphic", "taggit"])
def test_a_packages_reads_are_served_and_follow_its_writes(both, package):
    assert queries_of_right_answers(both, package) == []


@pytest.mark.once
@pytest.mark.parametrize("package", ["safedelete", "tree_queries", "cte", "queryable_properties"])
def test_a_package_with_a_query_class_of_its_own_is_left_to_the_database(both, package):
    assert queries_of_right_answers(both, package)


@pytest.mark.once
def test_the_autodetector_sees_what_it_sees_without_cacheguard(both):
    guarded, plain = in_both(both, child.migrations)
    assert guarded == plain
    assert "PageManager" in guarded[0]
    assert guarded[1] == []


@pytest.mark.databases("postgresql")
@pytest.mark.skipif(not find_spec("psqlextra"), reason="django-postgres-extra doesn't support Django 6 yet")
def test_reads_through_another_packages_backend_are_left_to_the_database(database_server):
    with projects(database_server, ENGINE="psqlextra.backend") as both:
        assert queries_of_right_answers(both, "psqlextra")
