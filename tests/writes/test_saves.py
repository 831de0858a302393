"""A `save()` sends what Django would."""

import gc
import weakref
from io import StringIO
from itertools import product
from unittest import mock

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, TextField
from django.db.models.sql.compiler import SQLCompiler, SQLDeleteCompiler, SQLUpdateCompiler

from tests.app.models import Item, Restaurant, Shelf, Ticket
from tests.writes.support import SERVING, plain_django, stock

pytestmark = SERVING


def sent(save):
    """Return the UPDATEs that a project's execute wrapper sees, and the save's error."""
    seen = []

    def note(execute, sql, params, many, context):
        if sql.startswith("UPDATE"):
            seen.append((sql, repr(tuple(params))))
        return execute(sql, params, many, context)

    with connection.execute_wrapper(note):
        try:
            save()
        except (DatabaseError, ValueError, TypeError) as error:
            return seen, type(error), str(error)
    return seen


def test_every_save_sends_djangos_statement(items):
    ticket, shelf = Ticket.objects.create(), Shelf.objects.create()
    Restaurant.objects.create(pk=1)
    saves = [
        *(
            Item(pk=pk, slug=slug, stock=count, shelf=place).save
            for pk, slug, count, place in product([1, "1"], [None, "a"], [3, "x", None], [None, shelf])
        ),
        lambda: Item(pk=1, stock=F("stock") + 1).save(),
        lambda: Item(pk=1, stock=shelf).save(),
        lambda: Item(pk=2, stock=5, name="%s").save(update_fields=["stock", "name"]),
        lambda: Item(pk=99).save(force_update=True),
        lambda: Item(pk=2**70).save(force_update=True),
        Ticket(pk=ticket.pk, seat=4).save,
        Restaurant(pk=1, name="Inn", stars=2).save,
    ]
    with plain_django():
        expected = [sent(save) for save in saves]
    for _ in range(3):
        assert [sent(save) for save in saves] == expected


@pytest.mark.once
@pytest.mark.parametrize("owner", [SQLUpdateCompiler, SQLCompiler])
def test_a_package_that_patches_the_compiler_late_sees_every_save(owner):
    execute, seen = owner.execute_sql, []

    def patched(compiler, *args):
        seen.append(compiler.query.model)
        return execute(compiler, *args)

    shelf = Shelf.objects.create()
    for _ in range(4):
        shelf.save()
    with mock.patch.object(owner, "execute_sql", patched):
        for _ in range(5):
            shelf.save()
    assert seen == [Shelf] * 5


@pytest.mark.once
def test_a_projects_field_prepares_its_value_once_for_each_save(items):
    with mock.patch.object(TextField, "get_prep_value", lambda field, stream: stream.read()):
        for _ in range(5):
            Item(pk=1, notes=StringIO("text"), shelf_id=F("shelf")).save(update_fields=["notes", "shelf"])
            assert Item.objects.uncached().get(pk=1).notes == "text"


@pytest.mark.once
def test_a_compiled_save_keeps_no_value_alive(items):
    class Text(str):
        pass

    notes = [Text("notes") for _ in range(4)]
    alive = weakref.WeakValueDictionary(enumerate(notes))
    while notes:
        Item(pk=1, notes=notes.pop()).save(update_fields=["notes", "active"])
    Item(pk=1).save()
    gc.collect()
    assert not alive


def also_the_next_row(as_sql):
    def patched(compiler):
        sql, params = as_sql(compiler)
        return f"{sql} OR id = 2", params

    return patched


@pytest.mark.parametrize("how", ["patch", "subclass"])
def test_a_write_is_seen_as_another_packages_compiler_made_it(items, how):
    compilers = connection.ops.compiler("SQLUpdateCompiler") and connection.ops._cache
    base = compilers.SQLUpdateCompiler
    if how == "patch":
        patch = mock.patch.object(SQLUpdateCompiler, "as_sql", also_the_next_row(SQLUpdateCompiler.as_sql))
    else:
        subclass = type("Compiler", (base,), {"as_sql": also_the_next_row(base.as_sql)})
        patch = mock.patch.object(compilers, "SQLUpdateCompiler", subclass)
    with patch:
        Item(pk=1, stock=3).save()
    assert (stock(1), stock(2)) == (3, 3)


def test_a_delete_that_another_package_makes_an_update_keeps_the_row():
    def soften(compiler):
        where, params = compiler.compile(compiler.query.where)
        return f"UPDATE app_ticket SET seat = 9 WHERE {where}", params

    pk = Ticket.objects.create().pk
    with mock.patch.object(SQLDeleteCompiler, "as_sql", soften):
        Ticket.objects.get(pk=pk).delete()
    assert Ticket.objects.get(pk=pk).seat == 9


def test_a_package_that_patches_commit_late_sees_every_commit(items):
    with (
        mock.patch.object(
            BaseDatabaseWrapper, "commit", autospec=True, side_effect=BaseDatabaseWrapper.commit
        ) as commit,
        transaction.atomic(),
    ):
        Item(pk=1, stock=3).save()
    assert (commit.call_count, stock()) == (1, 3)
