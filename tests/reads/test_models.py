"""Any kind of model, key, manager and queryset."""

import copy
import pickle
from datetime import date

import pytest
from django.apps import apps
from django.contrib.auth import get_user
from django.contrib.auth.models import User, UserManager
from django.contrib.sessions.backends.db import SessionStore
from django.db import transaction
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.state import ModelState, ProjectState
from django.db.models import Manager, QuerySet
from django.db.models.manager import BaseManager
from django.db.models.query import ModelIterable
from django.db.models.signals import post_init
from django.utils import timezone, translation

from cacheguard import GuardedManager, GuardedQuerySet
from tests.app.models import Book, Item, Place, Restaurant, Shelf, Stocking, Ticket
from tests.reads.oracle import (
    assert_cached,
    assert_hit,
    assert_not_served,
    assert_right,
    assert_served,
    picture,
    sql,
)
from tests.reads.zoo.models import (
    Car,
    Day,
    Insured,
    Member,
    Note,
    NoteQuerySet,
    Report,
    ReportProxy,
    TrackedNote,
    TranslatedNote,
    Vehicle,
    Word,
)


def test_every_spelling_of_a_key_finds_one_slot():
    ticket = Ticket.objects.create()
    day = Day.objects.create(date=date(2024, 2, 9))
    stocking = Stocking.objects.create(store=1, sku=2)
    word = Word.objects.create(text="7")
    for row, counter, spellings in [
        (ticket, "seat", [str(ticket.pk), ticket.pk.hex.upper(), ticket.pk.int]),
        (day, "visits", ["2024-02-09", "2024-2-9"]),
        (stocking, "count", [("1", "2"), [1, 2]]),
        (word, "uses", [7]),
    ]:
        objects = type(row).objects
        assert_served(lambda: objects.get(pk=row.pk))
        for spelling in spellings:
            assert_hit(lambda: objects.get(pk=spelling))
        objects.filter(pk=spellings[0]).update(**{counter: 5})
        assert [getattr(objects.get(pk=each), counter) for each in spellings] == [5] * len(spellings)


def test_a_composite_key_is_found_by_its_parts_and_in_bulk():
    Stocking.objects.bulk_create(Stocking(store=store, sku=sku) for store in (1, 2) for sku in (1, 2))
    assert_served(lambda: Stocking.objects.get(sku=2, store=1))
    assert_served(lambda: list(Stocking.objects.filter(store__in=[1, 2], sku=1).order_by("-pk")))
    assert_cached(lambda: Stocking.objects.in_bulk([(2, 1), (1, 2), (3, 3)]))
    Stocking.objects.create(store=3, sku=3)
    assert len(Stocking.objects.in_bulk([(2, 1), (1, 2), (3, 3)])) == 3


def test_a_key_that_ignores_case_is_fresh_under_every_spelling():
    reads = [
        lambda: Word.objects.get(pk="ABC"),
        lambda: Word.objects.get(pk="abc"),
        lambda: Word.objects.get(pk="abc "),
        lambda: Word.objects.in_bulk(["ABC", "abc", "other"]),
        lambda: Word.objects.in_bulk(["Abc"]),
    ]
    for write in [
        lambda: None,
        lambda: Word.objects.create(text="abc"),
        lambda: Word.objects.filter(pk="ABC").update(uses=1),
        lambda: Word(text="Abc", uses=2).save(),
        lambda: Word.objects.filter(pk="abc").update(text="ABC"),
        lambda: Word(text="aBc").delete(),
    ]:
        write()
        for read in reads:
            assert_right(read)
    assert_cached(reads[0])


def test_a_key_too_long_for_a_slot_is_left_to_the_database():
    Word.objects.create(text="x" * 300)
    assert_not_served(lambda: Word.objects.get(pk="x" * 300))


def test_a_parent_and_its_child_see_each_others_writes():
    Restaurant.objects.create(pk=1)
    reads = [
        lambda: Place.objects.get(pk=1),
        lambda: Restaurant.objects.get(id=1),
        lambda: Restaurant.objects.get(place_ptr=1, stars__gte=0),
        lambda: Place.objects.get(pk=1).restaurant,
        lambda: Place.objects.select_related("restaurant").get(pk=1),
        lambda: list(Restaurant.objects.filter(name="b")),
        lambda: Place.objects.filter(restaurant__stars=2).count(),
    ]
    for write in [
        lambda: Place(pk=1, name="a").save(),
        lambda: Restaurant.objects.update(name="b", stars=2),
        lambda: Restaurant.objects.get(pk=1).delete(keep_parents=True),
        lambda: Restaurant(pk=1, name="b").save(),
        lambda: Place.objects.all().delete(),
    ]:
        write()
        for read in reads:
            assert_cached(read)


def test_a_child_of_two_parents_sees_writes_through_either():
    Insured.objects.create(policy=1)
    Car.objects.create(id=1, policy=2, plate="a")
    reads = [
        lambda: Car.objects.get(pk=1),
        lambda: Car.objects.get(plate="a"),
        lambda: Car.objects.get(policy=2),
        lambda: Car.objects.get(policy=1),
        lambda: list(Car.objects.filter(premium=5)),
        lambda: Vehicle.objects.select_related("car").get(pk=1),
    ]
    for write in [
        lambda: Insured.objects.filter(pk=2).update(premium=5),
        lambda: Insured(pk=2, premium=6).save(),
        lambda: Vehicle.objects.update(plate="b"),
        lambda: Car.objects.filter(pk=1).update(premium=5, plate="a", doors=2),
        lambda: Insured.objects.filter(pk=2).delete(),
    ]:
        write()
        for read in reads:
            assert_right(read)
        assert_cached(reads[0])


def test_a_manager_with_a_filter_never_returns_a_warm_row_that_it_excludes():
    Note.objects.bulk_create([Note(pk=1), Note(pk=2, owner=2, deleted_at=timezone.now())])
    assert_served(lambda: Note.objects.in_bulk([1, 2]))
    for rows in (Note.live, Note.mine, Note.mixed.by(1), Note.derived.by(1)):
        assert_cached(lambda: rows.get(pk=1))
        assert_cached(lambda: rows.get(pk=2))
        assert list(rows.in_bulk([1, 2])) == [1]
        assert_not_served(lambda: rows.uncached().get(pk=1))


@pytest.mark.once
def test_a_models_own_construction_runs_on_every_hit():
    Note.objects.create(pk=1)
    assert_served(lambda: Note.objects.get(pk=1))
    assert_hit(lambda: TrackedNote.objects.get(pk=1))
    assert_served(lambda: TrackedNote.objects.get(pk=1))
    for language, text in (("de", "hallo"), ("en", "hello")):
        with translation.override(language):
            assert_served(lambda: TranslatedNote.objects.get(pk=1))
            assert TranslatedNote.objects.get(pk=1).text == text


@pytest.mark.once
def test_a_post_init_receiver_hears_of_every_hit():
    def greet(instance, **_):
        instance.greeted = getattr(instance, "greeted", 0) + 1

    Note.objects.create(pk=1)
    post_init.connect(greet, sender=Note)
    assert_served(lambda: Note.objects.get(pk=1))
    assert Note.objects.get(pk=1).greeted == 1
    post_init.disconnect(greet, sender=Note)


class Stamping(ModelIterable):
    def __iter__(self):
        for row in super().__iter__():
            row.stamped = True
            yield row


class OwnIteration(QuerySet):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._iterable_class = Stamping


class OwnFetch(QuerySet):
    def _fetch_all(self):
        if self._result_cache is None:
            self._result_cache = list(Stamping(self))


class OwnFetchBehindOurs(GuardedQuerySet, OwnFetch):
    pass


class OwnGet(QuerySet):
    def get(self, **conditions):
        row = super().get(**conditions)
        row.stamped = True
        return row


def manager_of(model, manager):
    manager.model = model
    return manager


@pytest.mark.once
@pytest.mark.parametrize("kind", [OwnIteration, OwnFetch, OwnFetchBehindOurs, OwnGet])
def test_a_querysets_own_code_runs_for_a_warm_row(kind):
    Note.objects.create(pk=1)
    assert_served(lambda: Note.objects.get(pk=1))
    assert manager_of(Note, GuardedManager.from_queryset(kind)()).get(pk=1).stamped


@pytest.mark.once
def test_a_queryset_that_chooses_another_database_is_not_served():
    class Sharded(GuardedQuerySet):
        db = "other"

    Item.objects.create(pk=1)
    assert_served(lambda: Item.objects.get(pk=1))
    assert_not_served(lambda: Sharded(Item).get(pk=1))


@pytest.mark.once
def test_a_querysets_own_method_comes_before_ours_of_the_same_name():
    class Posts(QuerySet):
        def pin(self, where):
            return where

    assert manager_of(Note, GuardedManager.from_queryset(Posts)()).pin("top") == "top"


def revived(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.once
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, revived])
def test_querysets_and_rows_can_be_copied_and_pickled(duplicate):
    Note.objects.create(pk=1)
    Book.objects.create(shelf=Shelf.objects.create())
    for manager in (Note.mine, Note.mixed, Note.derived):
        rows = duplicate(manager.all())
        assert_cached(lambda: rows.by(1).filter(pk=1).get())
        assert_not_served(lambda: duplicate(manager.uncached()).filter(pk=1).get())
    assert_cached(lambda: duplicate(Shelf.objects.filter(books__active=True)).get())
    assert picture(duplicate(Note.objects.get(pk=1))) == picture(duplicate(Note.objects.uncached().get(pk=1)))


@pytest.fixture
def guarded_users(configure):
    User(pk=1).groups.none()  # a related manager that was made before the setting took effect
    configure(MODELS={"auth.User": {}, "auth.Group": {"queries": True}})


def test_a_setting_guards_another_apps_model(guarded_users):
    user = User.objects.create_user("ada")
    assert_served(lambda: User.objects.get_by_natural_key("ada"))
    assert_served(lambda: User._default_manager.get(pk=user.pk))
    group = user.groups.create(name="staff")
    assert_served(lambda: list(user.groups.db_manager("default").all()))
    group.user_set.clear()
    assert not user.groups.exists()
    assert type(revived(User.objects)) is type(User.objects)
    assert isinstance(User.objects, UserManager)


@pytest.mark.once
def test_a_listed_models_manager_keeps_its_own_queryset_and_methods():
    class Pinning(BaseManager.from_queryset(NoteQuerySet)):
        def pin(self, where):
            return where

    manager = manager_of(Note, Pinning())
    assert_cached(lambda: manager.by(1).get(pk=1))
    assert manager.pin("top") == "top"


@pytest.mark.once
def test_guarding_causes_no_migration(guarded_users):
    assert ModelState.from_model(Item).managers == []
    assert all(type(manager) is Manager for _, manager in ModelState.from_model(Note).managers)
    loader = MigrationLoader(None)
    changes = MigrationAutodetector(loader.project_state(), ProjectState.from_apps(apps)).changes(
        loader.graph
    )
    assert "auth" not in changes


def test_a_new_password_ends_the_sessions_of_a_cached_user(settings, client, rf):
    settings.AUTH_USER_MODEL = "zoo.Member"
    member = Member.objects.create(name="ada")
    client.force_login(member)

    def visitor():
        request = rf.get("/")
        request.session = SessionStore(client.session.session_key)
        return get_user(request)

    assert visitor() == member
    assert_served(lambda: Member.objects.get(pk=member.pk))
    member.set_password("new")
    member.save()
    assert visitor().is_anonymous


@pytest.fixture
def create_report():
    kinds = []

    def create(kind, definition):
        sql(f"CREATE {kind} zoo_report {definition}")
        kinds.append(kind)

    yield create
    sql(f"DROP {kinds[0]} zoo_report")


def test_a_view_is_not_cached(create_report, caplog):
    create_report("VIEW", "AS SELECT id, owner FROM zoo_note")
    Note.objects.create(pk=1)
    for owner in (2, 3):
        Note.objects.update(owner=owner)
        assert_not_served(lambda: Report.objects.get(pk=1))
        assert_not_served(lambda: Report.objects.filter(owner=2).count())
    assert caplog.text.count("Its table is a view") == 1


def test_an_unmanaged_table_is_not_trusted_to_be_unique(create_report):
    create_report("TABLE", "(id bigint, owner integer)")
    Report.objects.create(pk=1, owner=1)
    for model in (Report, ReportProxy):
        assert_cached(lambda: model.objects.get(owner=1))
    Report.objects.create(pk=2, owner=1)
    for model in (Report, ReportProxy):
        assert_right(lambda: model.objects.get(owner=1))
    sql("INSERT INTO zoo_report VALUES (1, 5)")
    assert_not_served(lambda: Report.objects.get(pk=1))


def test_a_deferred_column_need_not_exist(create_report):
    create_report("TABLE", "(id bigint PRIMARY KEY, owner integer)")
    Report.objects.create(pk=1, owner=1)
    reads = [lambda: Report.objects.defer("owner").get(pk=1), lambda: list(Report.objects.only("id"))]
    for read in reads:
        assert_cached(read)
    sql("ALTER TABLE zoo_report DROP COLUMN owner")
    for read in reads:
        assert_right(transaction.atomic(read))
        assert_cached(read)


@pytest.mark.databases("postgresql")
def test_a_table_stops_being_cached_when_it_comes_under_row_level_security(create_report, caplog):
    create_report("TABLE", "(id bigint PRIMARY KEY, owner integer)")
    Report.objects.create(pk=1, owner=1)
    assert_served(lambda: Report.objects.get(pk=1))
    sql("ALTER TABLE zoo_report ENABLE ROW LEVEL SECURITY")
    assert_not_served(lambda: Report.objects.get(pk=1))
    assert caplog.text.count("under row-level security") == 1
