"""A `save()` sends what Django would."""

import gc
import weakref
from io import StringIO
from itertools import product
from unittest import mock

import pytest
from django.db import DatabaseError, connection
from django.db.models import F, TextField
from django.db.models.sql.compiler import SQLCompiler, SQLUpdateCompiler

from tests.app.models import Item, Restaurant, Shelf, Ticket
from tests.writes.support import SERVING, plain_django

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
            Item(pk=pk, slug=slug, stock=stock, shelf=place).save
            for pk, slug, stock, place in product([1, "1"], [None, "a"], [3, "x", None], [None, shelf])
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
