"""Compares a read with what plain Django gives, by value, type, order and exception."""

import os
import re
import sys
from contextlib import ExitStack, contextmanager
from inspect import isfunction
from unittest import mock

import pytest
from django.db import connection
from django.db.models import Manager, Model, QuerySet
from django.db.models.fields.files import FieldFile
from django.db.models.query import ModelIterable
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler

from cacheguard import explain, shortcuts
from cacheguard.databases import process
from tests.helpers import queries, runtime
from tools.servers import wait_until

STATE = ("db", "adding", "fields_cache", "fetch_mode")


def patches_on(owner):
    """Return what we replaced on the class, by name."""
    ours = lambda method: isfunction(method) and "cacheguard." in method.__globals__["__name__"]
    return {name: method.__wrapped__ for name, method in vars(owner).items() if ours(method)}


@contextmanager
def plain_django():
    """Take our patches off Django's reads, so that a fault in them can't show on both sides."""
    with ExitStack() as stack:
        for owner in (QuerySet, Manager, Query, ModelIterable, SQLCompiler):
            stack.enter_context(mock.patch.multiple(owner, **patches_on(owner)))
        yield


def picture(value, within=()):
    """Equal only for values that no caller can tell apart."""
    if isinstance(value, Model):
        if any(value is outer for outer in within):
            return "a cycle"
        state = {name: getattr(value._state, name, None) for name in STATE}
        held = {"_prefetched_objects_cache": {}, **vars(value), "_state": state}
        return type(value), picture(held, (*within, value))
    if isinstance(value, dict):
        return {key: picture(part, within) for key, part in value.items()}
    if isinstance(value, list | tuple | QuerySet):
        return [isinstance(value, tuple), *(picture(part, within) for part in value)]
    return type(value), repr(value.name if isinstance(value, FieldFile) else value)


def outcome(read):
    try:
        return picture(read())
    except Exception as error:
        return type(error), re.sub(" at 0x[0-9a-f]+", "", str(error)), type(error.__context__)


def truth(read):
    with plain_django():
        return outcome(read)


def tiers_of(read, expected):
    with explain() as reads:
        assert outcome(read) == expected, (reads, read())  # an error shows with its traceback
    return {each.tier for each in reads}


def assert_served(read):
    """It gives what Django gives on a miss, from Redis and from memory. Hits run no SQL."""
    expected = truth(read)
    wait_until(lambda: any(tiers_of(read, expected) == {"memory"} for _ in range(8)), "a read from memory")
    assert_hit(read, expected)
    runtime().local.clear()
    assert "redis" in assert_hit(read, expected)


def assert_hit(read, expected=None):
    expected = truth(read) if expected is None else expected
    with queries() as seen, explain() as reads:
        tiers = tiers_of(read, expected)
    assert seen == [], reads
    assert tiers
    return tiers


def assert_cached(read):
    """For answers that memory need not keep."""
    expected = truth(read)
    for _ in range(2):
        tiers_of(read, expected)
    assert_hit(read, expected)


def assert_right(read):
    """For a read that may go to the database. It fails if the cache is not at work at all."""
    assert shortcuts.SERVING.is_on()
    assert not process.current().refusal
    expected = truth(read)
    for _ in range(3):
        tiers_of(read, expected)


def assert_not_served(read):
    expected = truth(read)
    for _ in range(3):
        assert tiers_of(read, expected) <= {"database"}


def sql(statement, *params):
    with connection.cursor() as cursor:
        cursor.execute(statement, params or None)


@contextmanager
def djangos_calls(*functions):
    """Yield a list of those of the functions that are called. A mock would switch our shortcuts off."""
    names, called = {function.__code__: function.__qualname__ for function in functions}, []

    def note(frame, event, _):
        if event == "call" and frame.f_code in names:
            called.append(names[frame.f_code])

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)


@contextmanager
def nothing_built():
    with djangos_calls(Query.clone, Query.build_filter, SQLCompiler.as_sql) as called:
        yield
    assert called == [], called


HAS_RECIPES = os.environ.get("TEST_RECIPES") != "off"
needs_recipes = pytest.mark.skipif(not HAS_RECIPES, reason="recipes are off")
