"""A shortcut is off where another package, or another Django, has replaced what it would skip."""

import functools
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import django
import pytest
from django.db.models import CharField, ForeignObject, Model, QuerySet, lookups
from django.db.models.deletion import Collector
from django.db.models.expressions import Col
from django.db.models.fields.related_descriptors import ForwardManyToOneDescriptor
from django.db.models.functions import Cast
from django.db.models.query import ModelIterable
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.where import WhereNode

from cacheguard import explain
from tests.app.models import Book, Shelf, Ticket
from tests.helpers import no_queries
from tests.processes import ROOT
from tests.reads.oracle import assert_served, needs_recipes
from tools.servers import wait_until

pytestmark = pytest.mark.once

READS = [
    lambda: Book.objects.get(pk=1),
    lambda: Book(shelf_id=1).shelf,
    lambda: list(Book.objects.filter(shelf__name="top", stock=1)),
    lambda: Book.objects.filter(stock=1).count(),
]


@pytest.fixture(autouse=True)
def warm(serving):
    Book.objects.create(pk=1, stock=1, shelf=Shelf.objects.create(pk=1, name="top"))
    Book.objects.create(pk=2, stock=1, shelf_id=1)
    for read in READS:
        assert_served(read)


def wrapped(method, calls, change=lambda result, *args: result):
    """As a package wraps a method, with an argument of its own."""

    @functools.wraps(method)
    def patched(*args, extra=None, **kwargs):
        calls.append(extra)
        return change(method(*args, **kwargs), *args)

    return patched


@pytest.fixture
def patch(monkeypatch):
    """Wraps a method, and returns the list of its calls."""

    def patch(owner, name, *change):
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name), calls := [], *change))
        return calls

    return patch


def test_a_patch_that_scopes_rows_by_user_gives_each_user_their_own(patch):
    user = []

    def scoped(compiled, compiler):
        sql, params = compiled
        return sql.replace(" WHERE ", f' WHERE "app_book"."id" = {user[-1]} AND '), params

    patch(SQLCompiler, "as_sql", scoped)
    for pk in (1, 1, 1, 2, 2, 1):
        user.append(pk)
        assert [book.pk for book in Book.objects.filter(shelf__name="top", stock=1)] == [pk]
        assert Book.objects.filter(pk=1).exists() == (pk == 1)
    with explain() as reads:
        Book.objects.get(pk=1)
    assert reads[0].reason == f"shortcut off: {__name__} has patched SQLCompiler.as_sql"


@pytest.mark.parametrize(
    ("owner", "name", "reads"),
    [
        (Query, "add_q", READS),
        (Query, "build_filter", READS),
        (Query, "chain", READS),
        (Query, "get_compiler", READS),
        (SQLCompiler, "execute_sql", READS),
        (SQLCompiler, "get_from_clause", READS),
        (WhereNode, "as_sql", READS),
        (Col, "as_sql", READS),
        (lookups.Exact, "as_sql", READS),
        (QuerySet, "filter", READS),
        (QuerySet, "_fetch_all", READS[:3]),
        (ModelIterable, "__iter__", READS[:3]),
        (Model, "__init__", READS[:3]),
        (ForeignObject, "get_extra_restriction", READS[2:3]),
        (ForwardManyToOneDescriptor, "get_queryset", READS[1:2]),
    ],
    ids=lambda each: getattr(each, "__name__", each if isinstance(each, str) else ""),
)
def test_a_later_patch_is_called_at_once_and_always(patch, monkeypatch, owner, name, reads):
    monkeypatch.setattr("cacheguard.shortcuts.REVIEW_EVERY", 600, raising=False)
    calls = patch(owner, name)
    for read in reads * 4:
        calls.clear()
        read()
        assert calls


def test_a_later_patch_of_any_other_class_is_noticed_soon(patch):
    patch(CharField, "get_prep_value", lambda value, field, given: "low")
    wait_until(lambda: READS[2]() == [], "the patch to be noticed")
    assert [READS[2]() for _ in range(4)] == [[]] * 4


@needs_recipes
@pytest.mark.parametrize(
    ("owner", "name", "shortcut"), [(Query, "add_q", "recipes"), (QuerySet, "filter", "quick hits")]
)
def test_only_the_affected_shortcut_is_off_and_only_while_the_patch_is_there(
    monkeypatch, owner, name, shortcut
):
    from cacheguard import shortcuts

    with monkeypatch.context() as inner:
        inner.setattr(owner, name, wrapped(getattr(owner, name), []))
        assert shortcuts.switched_off() == {shortcut: f"{__name__} has patched {owner.__name__}.{name}"}
        with no_queries():
            READS[0]()
    assert shortcuts.switched_off() == {}


@pytest.mark.databases("postgresql", "sqlite")
def test_a_patch_of_deletion_decides_what_is_deleted(monkeypatch):
    """The package has patched `Collector.delete` before our own patches were installed."""

    def soft_delete(collector, reason="none"):
        return sum(rows.update(seat=-1) for rows in collector.fast_deletes), {}

    ticket = Ticket.objects.create()
    monkeypatch.setattr(inspect.unwrap(Collector.delete), "__code__", soft_delete.__code__)
    monkeypatch.setattr(inspect.unwrap(Collector.delete), "__defaults__", soft_delete.__defaults__)
    Ticket.objects.filter(pk=ticket.pk).delete()
    assert Ticket.objects.get(pk=ticket.pk).seat == -1


def test_a_guarded_table_that_only_the_sql_names_is_not_served():
    class Typed(CharField):
        def cast_db_type(self, connection):
            return "text) || CAST((SELECT name FROM app_shelf) AS text"

    read = lambda: Book.objects.values_list(Cast("title", Typed()), flat=True).first()
    for name in ("top", "top", "low"):
        Shelf.objects.update(name=name)
        assert [read() for _ in range(3)] == [f"book{name}"] * 3


SITE = """
import os, django
url = os.environ["TEST_REDIS_URL"]
from django.conf import settings
settings.configure(
    INSTALLED_APPS=["cacheguard", "tests.app"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHES={"default": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": url}},
    CACHEGUARD={"TRIGGERS": False, "TIMEOUT": 5},
    SECRET_KEY="only for tests",
)
from django.db.models import QuerySet, sql
from django.db.models.sql.compiler import SQLCompiler
%s
django.setup()
from django.core.management import call_command
from cacheguard import explain
from tests.app.models import Book, Sale

call_command("migrate", run_syncdb=True, verbosity=0)
Book.objects.create(pk=1, slug="forbidden")
for _ in range(4):
    with explain() as reads:
        assert Book.objects.get(pk=1).pk == 1
        assert not Sale.objects.exists()
    %s
print(reads[0].reason or "served")
"""
CHECK_IN_FILTER = """try:
        Book.objects.get(slug="forbidden")
        print("The check was skipped.")
    except PermissionError:
        pass"""
# What is changed in a copy of Django, what is done before it starts, what is checked, and what the reads say.
OTHER_DJANGOS = {
    "a mutable attribute": (
        [("db/models/sql/query.py", r"(\n        self\._filtered_relations = \{\})", r"\1; self.notes = []")],
        "",
        "Book.objects.all().query.notes.append(1); assert Book.objects.all().query.notes == []",
        "unsupported query: Query.notes",
    ),
    "a keyword of execute_sql": (
        [
            (
                "db/models/sql/compiler.py",
                r"chunk_size=GET_ITERATOR_CHUNK_SIZE,?\n    \):(\s+\"\"\"\s+Run the)",
                r"chunk_size=100, hint=None):\1",
            ),
            ("db/models/sql/compiler.py", r"execute_sql\(SINGLE\)", "execute_sql(SINGLE, hint=1)"),
        ],
        "",
        "assert Book.objects.exists()",
        "served",
    ),
    "a check in filter()": (
        [
            (
                "db/models/query.py",
                r'(\n        self._not_support_combined_queries\("filter"\))',
                r'\1\n        if kwargs.get("slug") == "forbidden": raise PermissionError',
            )
        ],
        "",
        CHECK_IN_FILTER,
        "served",
    ),
    "a later release": (
        [],
        "django.VERSION = (6, 2, 0, 'final', 0)",
        "",
        "shortcut off: Django 6.2 has not been tested",
    ),
    "an earlier patch": (
        [],
        "run = SQLCompiler.execute_sql; SQLCompiler.execute_sql = lambda *a, **k: run(*a, **k)",
        "",
        "shortcut off: __main__ has patched SQLCompiler.execute_sql",
    ),
}


@pytest.mark.parametrize("name", OTHER_DJANGOS)
def test_a_site_behaves_as_its_own_django_does(tmp_path, name):
    edits, before, check, expected = OTHER_DJANGOS[name]
    source, copy = Path(django.__file__).parent, tmp_path / "django"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("contrib", "locale"))
    for folder in ("contrib", "conf/locale"):
        (copy / folder).symlink_to(source / folder)
    for file, pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, (copy / file).read_text())
        assert count == 1
        (copy / file).write_text(text)
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + SITE % (before, check or "pass")
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == f"{expected}\n"
