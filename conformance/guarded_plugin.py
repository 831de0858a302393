"""A pytest plugin that serves every test's reads from the cache, and sees to it that they are hits.

Most tests write a row and read it once, which is a miss. So after a test's first pass, each read that misses
is made again, and the test is given that answer: from Redis in the second pass, and from memory in the third.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import pytest
from django.db import connections
from django.test import TransactionTestCase
from django.test.utils import CaptureQueriesContext

import cacheguard
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.testing import serving
from conformance.plugin import job, results
from conformance.sabotage import SABOTAGES

ANSWER = "cacheguard.reads.executor:answer"
PROCESS = "cacheguard.databases.process:current"
FOLLOW = "cacheguard.recipes.recipe:follow"

LOOKS_AT_SQL = re.compile(r"captured_queries|CaptureQueriesContext|assertNumQueries\(.*\) as ")

Function = Callable[..., Any]


class Pass:
    """The pass of the test that is running."""

    rereads = 0
    looks_at_sql = False
    reads: list[cacheguard.Read] = []


class WarningCounter(logging.Handler):
    """cacheguard logs a fault that it has worked around, so a test may pass in spite of one."""

    def emit(self, record: logging.LogRecord) -> None:
        results.warnings[record.getMessage()] += 1


@pytest.fixture(scope="session", autouse=True)
def served(seeded_database: None) -> Iterator[None]:
    if job.sabotage:
        wrap(*SABOTAGES[job.sabotage])
    logging.getLogger("cacheguard").addHandler(WarningCounter(logging.WARNING))
    wrap(ANSWER, _rereading)
    wrap(FOLLOW, _counting_recipes)
    with patch.object(TransactionTestCase, "assertNumQueries", _assert_num_queries), serving():
        yield


@pytest.fixture(autouse=True)
def explained(request: pytest.FixtureRequest) -> Iterator[None]:
    with cacheguard.explain() as Pass.reads:
        Pass.rereads = len(results.tests[request.node.nodeid]) - 1
        test = inspect.unwrap(request.function)
        Pass.looks_at_sql = hasattr(test, "__code__") and bool(LOOKS_AT_SQL.search(inspect.getsource(test)))
        yield
        Pass.rereads = 0
    for read in Pass.reads:
        results.tiers[read.tier] += 1
        if read.tier == "database":
            results.reasons[read.reason] += 1


@pytest.fixture
def django_assert_num_queries() -> Function:
    return lambda expected: _counting_queries(expected, "default")


def wrap(name: str, wrapper: Callable[[Function], Function]) -> None:
    """Replace a method, or a function in every module of cacheguard that has imported it."""
    original = resolve_name(name)
    replacement = wraps(original)(wrapper(original))
    owner, dot, _ = name.partition(":")[2].rpartition(".")
    modules = [module for path, module in sys.modules.items() if path.startswith("cacheguard.")]
    for holder in [resolve_name(f"{name.partition(':')[0]}:{owner}")] if dot else modules:
        for attribute, value in list(vars(holder).items()):
            if value is original:
                setattr(holder, attribute, replacement)


def _rereading(answer: Function) -> Function:
    def reread(*args: Any, **kwargs: Any) -> Any:
        if Pass.looks_at_sql and any(each.force_debug_cursor for each in connections.all()):
            raise Bypass(Reason.UNCACHED)  # a hit sends no SQL, and a miss sends more than Django's
        reads = Pass.reads
        known = len(reads)
        answered = answer(*args, **kwargs)
        if len(reads) != known + 1 or reads[-1].reason != "miss":
            return answered
        for _ in range(Pass.rereads):
            del reads[known:]
            if Pass.rereads == 1:
                resolve_name(PROCESS)().runtime.local.clear()
            with _unlogged():
                answered = answer(*args, **kwargs)
        return answered

    return reread


@contextmanager
def _unlogged() -> Iterator[None]:
    """Keep a query of our own making from the test's count."""
    logs = [(each.queries_log, len(each.queries_log)) for each in connections.all(initialized_only=True)]
    yield
    for log, length in logs:
        while len(log) > length:
            log.pop()


def _counting_recipes(follow: Function) -> Function:
    def count(*args: Any, **kwargs: Any) -> Any:
        followed = follow(*args, **kwargs)
        results.recipe_uses += followed is not None
        return followed

    return count


@contextmanager
def _counting_queries(expected: int, using: str) -> Generator[CaptureQueriesContext]:
    """Allow one query fewer for each hit, and never one more."""
    known = len(Pass.reads)
    with CaptureQueriesContext(connections[using]) as captured:
        yield captured
    hits = sum(read.tier != "database" for read in Pass.reads[known:])
    if not expected - hits <= len(captured) <= expected:
        queries = "\n".join(query["sql"] for query in captured.captured_queries)
        raise AssertionError(f"{len(captured)} queries and {hits} hits, not {expected} queries:\n{queries}")


def _assert_num_queries(
    _: object, num: int, func: Function | None = None, *args: Any, using: str = "default", **kwargs: Any
) -> Any:
    if func is None:
        return _counting_queries(num, using)
    with _counting_queries(num, using):
        func(*args, **kwargs)
    return None
