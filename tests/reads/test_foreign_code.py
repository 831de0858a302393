"""Less usual ways in which a project or a package changes what Django does with a query."""

import contextlib
import inspect
import threading

import pytest
from django.db import connection, models
from django.db.backends.signals import connection_created
from django.db.models import Count, F, Q, QuerySet, lookups
from django.db.models.query import RelatedPopulator
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.datastructures import BaseTable
from django.test.utils import register_lookup
from django.utils import translation
from django.utils.decorators import method_decorator

from cacheguard import shortcuts
from cacheguard.patches import models as model_patches
from cacheguard.patches import table
from tests.app.models import Book, Sale, Shelf
from tests.reads.oracle import assert_right, assert_served, outcome, truth
from tests.reads.zoo.models import Note

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Book.objects.bulk_create(Book(pk=pk, stock=pk, slug=f"s{pk}", shelf_id=1) for pk in range(1, 4))
    table.forget()


def settle():
    """Don't wait for the next look at the classes that are not watched on every read."""
    shortcuts.review()


def test_changing_a_lookup_in_place_reaches_no_other_caller():
    read = lambda: sorted(Shelf.objects.filter(books__active=True).values_list("pk", flat=True))
    expected = truth(read)
    for _ in range(4):
        Shelf.objects.filter(books__active=True).values_list("pk", flat=True)
    mine = Shelf.objects.filter(books__active=True).values_list("pk", flat=True)
    mine.query.where.children[0].rhs = False
    assert list(mine) == []
    assert outcome(read) == expected


def test_changing_join_type_reaches_no_other_caller():
    make = lambda: Shelf.objects.annotate(n=Count("books")).order_by("pk")
    read = lambda: [(s.pk, s.n) for s in make()]
    expected = truth(read)
    for _ in range(4):
        make()
    mine = make()
    mine.query.alias_map["app_book"].join_type = "INNER JOIN"
    list(mine)
    assert outcome(read) == expected


class OnShelf(lookups.Exact):
    lookup_name = "if_any_shelf"

    def get_prep_lookup(self):
        return self.rhs if Shelf.objects.filter(name="top").exists() else -1


class Named(lookups.In):
    lookup_name = "shelf_pks"

    def get_prep_lookup(self):
        return list(Shelf.objects.values_list("pk", flat=True))


@pytest.mark.parametrize("lookup", [OnShelf, Named], ids=["exists", "values"])
def test_a_query_made_while_an_aggregate_resolves_is_not_taken_for_it(lookup):
    with register_lookup(models.IntegerField, lookup):
        assert_right(
            lambda: Book.objects.aggregate(n=Count("pk", filter=Q(**{f"stock__{lookup.lookup_name}": 1})))
        )


def test_a_wrapper_added_on_connecting_stays():
    seen = []

    def tracer(execute, *args):
        return execute(*args)

    def on_connect(connection, **_):
        connection.execute_wrappers.append(tracer)

    def work():
        try:
            list(Sale.objects.all())
            seen.extend(connection.execute_wrappers)
        finally:
            connection.close()

    connection_created.connect(on_connect)
    try:
        (t := threading.Thread(target=work)).start()
        t.join()
    finally:
        connection_created.disconnect(on_connect)
    assert tracer in seen, seen


@pytest.mark.parametrize("model", [Sale, Book])
def test_a_mixins_method_of_our_name_is_not_hidden(model):
    class Pinning:
        def pin(self):
            return "mine"

    class QS(QuerySet, Pinning):
        pass

    assert QS(model).pin() == "mine"


def test_an_earlier_patch_of_a_related_manager_stays(monkeypatch):
    monkeypatch.setattr(Shelf.books.related_manager_cls, "special", lambda self: 1, raising=False)
    model_patches.guard_related_managers()
    assert Shelf(pk=1).books.special() == 1


class Scoped(BaseTable):
    def as_sql(self, compiler, connection):
        return "(SELECT * FROM app_book WHERE stock > 1) app_book", []


def test_a_querys_own_base_table_is_used():
    def read():
        qs = Book.objects.filter(pk=1)
        qs.query.alias_map["app_book"] = Scoped("app_book", "app_book")
        return list(qs)

    assert_right(read)


def test_base_table_class_is_used(monkeypatch):
    read = lambda: Book.objects.get(pk=1)
    assert_served(read)
    monkeypatch.setattr(Query, "base_table_class", Scoped)
    settle()
    assert outcome(read) == truth(read)


def scoped(wrapped, instance, args, kwargs):
    sql, params = wrapped(*args, **kwargs)
    return sql.replace(" WHERE ", ' WHERE "app_book"."stock" > 1 AND '), params


def test_a_patch_in_a_trusted_wrapper_is_noticed(monkeypatch):
    read = lambda: Book.objects.get(pk=1)
    assert_served(read)
    patched = method_decorator(lambda f: lambda *a, **k: scoped(f, None, a, k))(SQLCompiler.as_sql)
    monkeypatch.setattr(SQLCompiler, "as_sql", patched)
    settle()
    assert outcome(read) == truth(read)


def test_a_context_decorator_is_noticed(monkeypatch):
    @contextlib.contextmanager
    def forbid():
        raise PermissionError
        yield

    read = lambda: Book.objects.get(pk=1)
    assert_served(read)
    monkeypatch.setattr(SQLCompiler, "execute_sql", forbid()(SQLCompiler.execute_sql))
    settle()
    with pytest.raises(PermissionError):
        read()


@pytest.mark.parametrize(
    "read",
    [
        lambda: Book.objects.get(pk=1),
        lambda: Book.objects.filter(stock=1).count(),
        lambda: list(Book.objects.filter(stock=1)),
    ],
    ids=["get", "count", "list"],
)
def test_a_compiler_class_from_ops_is_used(monkeypatch, read):
    assert_served(read)

    class Mine(SQLCompiler):
        def as_sql(self, *a, **k):
            return scoped(super().as_sql, None, a, k)

    find = type(connection.ops).compiler
    monkeypatch.setattr(
        type(connection.ops), "compiler", lambda ops, name: Mine if name == "SQLCompiler" else find(ops, name)
    )
    settle()
    assert outcome(read) == truth(read)


def test_an_earlier_patch_of_init_chooses_the_query(monkeypatch):
    original = inspect.unwrap(QuerySet.__init__)

    def init(self, model=None, query=None, *a, **k):
        if query is None and model is Book:
            query = Query(model)
            query.add_q(Q(stock__gt=1))
        original(self, model, query, *a, **k)

    monkeypatch.setattr(QuerySet, "__init__", init)
    monkeypatch.setattr(shortcuts.RECIPES, "faults", [])
    next(p for p in table.patches() if (p.owner, p.name) == (QuerySet, "__init__")).install()
    settle()
    assert_right(Book.objects.count)


@pytest.mark.parametrize(
    "read",
    [lambda: Book.objects.get(slug="S1"), lambda: list(Book.objects.filter(slug="S1"))],
    ids=["get", "filter"],
)
def test_a_lookup_registered_later_on_a_field_is_used(read):
    for _ in range(5):
        outcome(read)
    with register_lookup(Book._meta.get_field("slug"), lookups.IExact, lookup_name="exact"):
        settle()
        assert outcome(read) == truth(read)


def test_a_virtual_field_follows_the_language():
    class Virtual(models.CharField):
        def get_attname_column(self):
            return self.name, None

        def get_col(self, alias, output_field=None):
            return self.model._meta.get_field(f"text_{translation.get_language()[:2]}").get_col(alias)

    field = Virtual(max_length=50)
    field.contribute_to_class(Note, "words", private_only=True)
    Note._meta._expire_cache()
    try:
        Note.objects.create()
        for language in ("en", "en", "en", "de"):
            with translation.override(language):
                assert_right(lambda: list(Note.objects.filter(words="hello").values_list("pk")))
    finally:
        Note._meta.private_fields.remove(field)
        Note._meta._expire_cache()


def test_a_patch_of_q_is_called(monkeypatch):
    user, resolve = [], Q.resolve_expression
    monkeypatch.setattr(
        Q, "resolve_expression", lambda q, *a, **k: resolve(q & Q(stock__gte=user[-1]), *a, **k)
    )
    for least in (1, 1, 1, 3):
        user.append(least)
        assert_right(lambda: Book.objects.aggregate(n=Count("pk", filter=Q(active=True))))


def test_a_patch_of_the_populator_sees_a_model(monkeypatch):
    read = lambda: list(Book.objects.select_related("shelf").filter(stock=1))
    populate = RelatedPopulator.populate

    def patched(self, row, obj):
        assert self.model_cls.__name__ == "Shelf"
        populate(self, row, obj)

    monkeypatch.setattr(RelatedPopulator, "populate", patched)
    settle()
    assert_right(read)


def test_a_later_patch_of_a_converter_is_called(monkeypatch):
    read = lambda: Book.objects.get(pk=1)
    assert_served(read)
    monkeypatch.setattr(models.JSONField, "from_db_value", lambda *a: "mine")
    settle()
    assert outcome(read) == truth(read)


def test_a_later_change_of_ordering_is_followed(monkeypatch):
    read = lambda: [b.pk for b in Book.objects.filter(active=True)]
    assert_served(read)
    monkeypatch.setattr(Book._meta, "ordering", ["-stock"])
    settle()
    assert outcome(read) == truth(read)


@pytest.mark.parametrize("hook", ["get_db_converters", "select_format", "get_col"])
def test_a_fields_hook_follows_the_caller(monkeypatch, configure, hook):
    from django.db.models.expressions import Col

    user = ["ann"]

    def converters(self, connection):
        who = user[-1]
        return [lambda value, *_: who]

    def select_format(self, compiler, sql, params):
        return (sql, params) if user[-1] == "ann" else ("'0'", params)

    def get_col(self, alias, output_field=None):
        return Col(alias, self, self if user[-1] == "ann" else models.TextField())

    monkeypatch.setattr(
        models.JSONField,
        hook,
        {"get_db_converters": converters, "select_format": select_format, "get_col": get_col}[hook],
        raising=False,
    )
    settle()
    configure(TIMEOUT=4)
    for who in ("ann", "ann", "ann", "bob"):
        user.append(who)
        for read in (
            lambda: Book.objects.get(pk=1).extra,
            lambda: [b.extra for b in Book.objects.filter(stock=1)],
        ):
            assert outcome(read) == truth(read)


def test_a_brief_patch_is_not_kept_in_a_recipe(monkeypatch):
    from unittest import mock

    read = lambda: [b.pk for b in Book.objects.filter(stock=F("id"))]
    assert_served(lambda: list(Book.objects.filter(rank=F("id"))))
    expected, resolve = truth(read), F.resolve_expression
    settle()
    with mock.patch.object(F, "resolve_expression", lambda f, *a, **k: resolve(F("shelf_id"), *a, **k)):
        Book.objects.filter(stock=F("id"))
        Book.objects.filter(stock=F("id"))
    settle()
    assert outcome(read) == expected
