"""A read that is not served is Django's own: the caller's objects, run once, on Django's thread."""

import threading

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models import Count, Func, IntegerField, Manager, Prefetch, Q
from django.utils.functional import SimpleLazyObject

from tests.app.models import Book, Item, Sale, Shelf
from tests.reads.oracle import assert_served
from tests.reads.zoo.models import Account, Membership, Team


@pytest.fixture
def team():
    """Eve is a member of this team, and an admin only of another."""
    eve = Account.objects.create(email="eve")
    ours, other = Team.objects.create(), Team.objects.create()
    Membership.objects.create(team=ours, account=eve, role="member")
    Membership.objects.create(team=other, account=eve, role="admin")
    return ours


@pytest.mark.parametrize(
    "first",
    [
        lambda: None,
        lambda: Membership.objects.update(role=Func("role", function="LOWER")),
        lambda: list(Team.objects.select_for_update()),
    ],
    ids=["nothing", "a write", "a lock"],
)
def test_a_filter_on_a_many_to_many_manager_stays_within_its_own_links(team, first):
    for _ in range(4):
        with transaction.atomic():
            first()
            for members in (team.members, team.members.uncached()):
                with pytest.raises(Account.DoesNotExist):
                    members.get(email="eve", membership__role="admin")
                assert not members.filter(membership__role="admin").exists()
                assert members.get(email="eve", membership__role="member")


def test_get_or_create_on_a_many_to_many_manager_stays_within_its_own_links(team):
    for number in range(4):
        found, is_new = team.members.get_or_create(membership__role="admin", defaults={"number": number})
        assert (found.email, is_new) == (None, True)


@pytest.mark.once
@pytest.mark.parametrize("model", [Sale, Item])
def test_a_lazy_argument_of_an_async_read_is_evaluated_in_djangos_thread(model):
    item = Item.objects.create(pk=1, shelf=Shelf.objects.create(pk=1))
    Sale.objects.create(pk=1, item=item)
    name, owner = ("item", Item) if model is Sale else ("shelf", Shelf)

    async def read():
        lazy = SimpleLazyObject(lambda: owner.objects.uncached().get(pk=1))
        return await model.objects.aget(pk=1, **{name: lazy})

    assert [async_to_sync(read)().pk for _ in range(4)] == [1] * 4


@pytest.mark.once
def test_an_async_prefetch_runs_a_tenants_manager_on_the_tenants_thread(monkeypatch):
    tenant = threading.local()
    tenant.rank = 1
    shelf = Shelf.objects.create()
    Book.objects.bulk_create([Book(pk=rank, rank=rank, shelf=shelf) for rank in (1, 2)])
    get_queryset = Manager.get_queryset

    def of_the_tenant(manager):
        rows = get_queryset(manager)
        return rows.filter(rank=tenant.rank) if manager.model is Book and hasattr(tenant, "rank") else rows

    assert_served(lambda: list(Shelf.objects.prefetch_related(Prefetch("books"))))
    monkeypatch.setattr(Manager, "get_queryset", of_the_tenant)

    async def read():
        return [each async for each in Shelf.objects.prefetch_related("books")]

    for _ in range(4):
        assert [book.pk for book in async_to_sync(read)()[0].books.all()] == [1]


@pytest.mark.once
def test_an_iterator_in_an_async_aggregate_is_used_once():
    Book.objects.create(pk=1, stock=3)

    async def read():
        return await Book.objects.aaggregate(n=Count("pk", filter=Q(stock__in=map(int, "3"))))

    assert [async_to_sync(read)() for _ in range(4)] == [{"n": 1}] * 4


@pytest.mark.once
@pytest.mark.parametrize(
    "use", [lambda rows, own: rows.annotate(n=own), lambda rows, own: rows.order_by(own)]
)
def test_a_projects_expression_is_compiled_as_often_as_by_django(use):
    compiled = []

    class Own(Func):
        output_field = IntegerField()

        def as_sql(self, compiler, connection, **_):
            compiled.append(self)
            return "(1 + 1)", []

    for _ in range(4):
        list(use(Book.objects.all(), Own()))
    assert len(compiled) == 4
