import asyncio
import enum
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial

import pytest
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured

from cacheguard.backend import UnkeyableArgument, cached
from tests.app.models import Item

pytestmark = pytest.mark.once

calls = []


class Size(enum.IntEnum):
    ONE = 1


@cached(timeout=1000, alias="other")
def double(value, times=2, *rest, marker=calls.append, **more):
    calls.append(value)
    return value and value * times


@cached(alias="other")
async def fetch(value):
    calls.append(value)
    return value


@cached
def describe(value):
    return repr(value)


class Basket:
    def __init__(self, number):
        self.number = number

    @cached(alias="other", key=lambda self: self.number)
    def total(self):
        calls.append(self.number)
        return self.number


@pytest.fixture(autouse=True)
def _other_cache(settings, on_single):
    settings.CACHES = {**settings.CACHES, "other": on_single}
    calls.clear()


def test_one_call_however_the_arguments_are_spelt():
    assert double(3) == double(3, 2) == double(times=2, value=3) == 6
    assert double(None) is double(None) is None
    assert double(3, a=1, b=2) == double(3, b=2, a=1)
    assert calls == [3, None, 3]
    assert 800 < caches["other"].ttl(double.cache_key(3)) <= 1000


def test_invalidation():
    for invalidate, again in [(partial(double.invalidate, value=1), [1]), (double.invalidate_all, [1, 2])]:
        double(1), double(2), Basket(3).total()
        calls.clear()
        invalidate()
        double(1), double(2), Basket(3).total()
        assert calls == again


def test_invalidate_all_refuses_keys_that_it_could_not_find(settings, on_single):
    def hashed(key, prefix, version):
        return f"{prefix}:{key if len(key) < 50 else hash(key)}"

    settings.CACHES = {"other": {**on_single, "KEY_FUNCTION": hashed}}
    with pytest.raises(ImproperlyConfigured, match="KEY_FUNCTION"):
        double.invalidate_all()


@pytest.mark.parametrize("swapped", [False, True], ids=["guarded", "in memory"])
def test_async_functions(settings, swapped):
    if swapped:
        settings.CACHES = {"other": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}

    async def run():
        return [await fetch(None), await fetch(None), await fetch.ainvalidate(None), await fetch(None)]

    assert (asyncio.run(run()), calls) == ([None, None, True, None], [None, None])


def distinct_keys():
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    values = [
        *(None, "None", 1, "1", b"1", 1.0, True, Size.ONE, Size, Decimal(1), Decimal("1.0"), 10**5000),
        *([], (), {}, set(), frozenset(), "", [""], [[]], ["a", "b"], ["a,b"], ['a",str"b'], [["a"], "b"]),
        *({"a", "b", "c", "d"}, {"a": "b"}, {"b": "a"}, {("a", "b")}, "\ud800", uuid.UUID(int=1)),
        *(noon, noon.astimezone(timezone(timedelta(hours=1))), noon.replace(tzinfo=None), date(2020, 1, 1)),
    ]
    return [function.cache_key(value) for function in (double, describe) for value in values]


def test_keys_differ_by_argument_and_function_but_not_by_process(children):
    keys = distinct_keys()
    assert len(set(keys)) == len(keys)
    assert children[0].call(distinct_keys) == keys


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("value", [object(), [Item(pk=1)], iter([]), circular()], ids=type)
def test_an_argument_that_cannot_be_keyed_is_named(value):
    with pytest.raises(UnkeyableArgument, match=r"double can't be cached by the argument 'times'.*key="):
        double(1, value)
    assert calls == []


def test_functions_that_could_share_a_name_need_their_own():
    def closure():
        return closure

    for function in (lambda: 1, closure, partial(describe, 1), Basket(1).total):
        with pytest.raises(TypeError, match="needs name="):
            cached(function)
    named = [cached(name=name, alias="other")(partial(describe.__wrapped__, name)) for name in ("a.x", "b.x")]
    assert [function() for function in named] == ["'a.x'", "'b.x'"]


def test_misuse_is_explained():
    def generator():
        yield

    with pytest.raises(TypeError, match="timeout=60"):
        cached(60)
    with pytest.raises(TypeError, match="generator"):
        cached(generator)
