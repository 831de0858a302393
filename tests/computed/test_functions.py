import asyncio
import threading
from collections import OrderedDict, namedtuple
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import count

import pytest
from asgiref.local import Local
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Permission, User
from django.db.models import Prefetch
from django.http import QueryDict
from django.test import RequestFactory
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import SafeString

from cacheguard import computed, explain
from cacheguard.computed.contents import Contents, Unkeyable
from cacheguard.core.clock import monotonic
from cacheguard.writes import staleness
from tests.app.models import Book, Shelf
from tests.computed.support import never_reused, outcome, page, reused, serve, warm
from tests.helpers import PATIENT

Pair = namedtuple("Pair", "a b")
in_thread, in_task, in_context = threading.local(), Local(), ContextVar("tenant", default=None)


@dataclass(slots=True)
class Slotted:
    a: object


class Hiding:
    def __init__(self, a):
        self.a = a

    def __getstate__(self):
        return {}


def distinct_values():
    moment = datetime(2020, 1, 1, tzinfo=UTC)
    return [
        *(
            ("a:b", "c"),
            ("a", "b:c"),
            ["a", "b:c"],
            Pair("a", "b:c"),
            (("a",), "b"),
            ("a", ("b",)),
            (("a", "b"),),
        ),
        *(1, True, "1", 1.0, b"1", Decimal(1), Decimal("1.0"), SafeString("1"), None, "None", 0.0, -0.0),
        *(
            moment,
            moment.astimezone(timezone.get_fixed_timezone(60)),
            moment.replace(tzinfo=None),
            date(2020, 1, 1),
        ),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), {1}, frozenset({1}), {}, [], ()),
        *(
            QueryDict("a=1&a=3"),
            QueryDict("a=2&a=3"),
            Slotted(1),
            Slotted(2),
            Hiding(1),
            Hiding(2),
            Book,
            Shelf,
        ),
        *(Book(pk=1, title="a"), Book(pk=1, title="b"), Book(pk=1, title="a", shelf=Shelf(name="x"))),
        *(Book(pk=1, title="a", shelf=Shelf(name="y")), *(lambda n=n: n for n in (1, 2))),
        *(
            Book.objects.filter(stock=1),
            Book.objects.filter(stock=2),
            Book.objects.filter(stock=1).values("pk"),
        ),
        *(User.objects.filter(pk=1), User.objects.filter(pk=2), User.objects.filter(pk=1).using("other")),
        *(Shelf.objects.prefetch_related(Prefetch("books", Book.objects.filter(stock=n))) for n in (1, 2)),
        *(translation.gettext_lazy("Yes"), translation.gettext_lazy("No")),
    ]


@pytest.mark.once
def test_values_that_differ_have_different_keys_and_equal_ones_the_same(transactional_db):
    for _ in range(3):  # so that the querysets have their recipes
        first, second = ([Contents(each).digest for each in distinct_values()] for _ in range(2))
        assert len(set(first)) == len(first)
    assert first == second


@pytest.mark.once
@pytest.mark.parametrize(
    "value",
    [object(), count(), iter([1]), threading.Lock(), [RequestFactory().get("/")], {}.keys(), in_thread],
)
def test_an_object_with_hidden_state_has_no_key(value):
    with pytest.raises(Unkeyable):
        Contents(value)


@pytest.mark.once
def test_arguments_are_told_apart_by_type_position_and_name():
    function = computed(lambda *args, **kwargs: repr((args, kwargs)))
    calls = [(("a:b", "c"), {}), (("a", "b:c"), {}), ((1,), {}), ((True,), {}), (("1",), {}), ((), {"a": 1})]
    for args, kwargs in calls * 2:
        assert warm(lambda: function(*args, **kwargs)) == repr((args, kwargs))  # noqa: B023


@pytest.mark.once
def test_two_functions_of_one_name_share_nothing():
    one, two = (computed(lambda n=n: n) for n in (1, 2))
    assert [warm(one), warm(two)] == [1, 2]


def test_a_method_follows_its_instance_and_what_it_reads():
    @dataclass
    class Report:
        least: int

        @computed
        def titles(self):
            return [book.title for book in Book.objects.filter(stock__gte=self.least)]

    Book.objects.create(title="a", stock=1)
    assert [warm(Report(1).titles), warm(Report(2).titles), reused(Report(1).titles)] == [["a"], [], ["a"]]
    Book.objects.update(stock=2)
    assert Report(2).titles() == ["a"]


def test_rows_that_were_read_before_the_call_count_by_their_contents():
    shelf = Shelf.objects.create()
    Book.objects.create(title="old", shelf=shelf)
    function = computed(lambda shelf: [book.title for book in shelf.books.all()])
    prefetched = Shelf.objects.prefetch_related("books").get
    before = prefetched()
    assert warm(lambda: function(prefetched())) == ["old"]
    Book.objects.update(title="new")
    assert [warm(lambda: function(prefetched())), warm(lambda: function(before))] == [["new"], ["old"]]


def test_the_memo_of_has_perm_counts_by_its_contents():
    def user():
        found = User.objects.get()
        found.get_all_permissions()
        return found

    User.objects.create().user_permissions.add(Permission.objects.get(codename="view_user"))
    may_view = computed(lambda user: user.has_perm("auth.view_user"))
    assert warm(lambda: may_view(user())) is warm(lambda: may_view(User.objects.get())) is True
    User.objects.get().user_permissions.clear()
    assert may_view(user()) is may_view(User.objects.get()) is False


def test_a_lazy_queryset_may_be_an_argument_but_not_a_result():
    Book.objects.create(title="old")
    function = computed(lambda books: [book.title for book in books])
    assert warm(lambda: function(Book.objects.all())) == ["old"]
    Book.objects.update(title="new")
    assert function(Book.objects.all()) == ["new"]
    lazy = computed(lambda: {"books": Book.objects.all()})
    assert never_reused(lazy).reason == "result can't be copied: a lazy queryset"


def test_a_lazy_object_in_a_result_is_evaluated_inside_the_trace():
    Book.objects.create(title="old")
    function = computed(lambda: [SimpleLazyObject(lambda: Book.objects.get().title)])
    assert warm(function) == ["old"]
    Book.objects.update(title="new")
    assert function() == ["new"]


def test_each_caller_gets_a_result_of_its_own():
    Book.objects.create(title="a", shelf=Shelf.objects.create())
    function = computed(lambda: list(Shelf.objects.prefetch_related("books")))
    for _ in range(4):
        (shelf,) = shelves = function()
        assert [book.title for book in shelf.books.all()] == ["a"]
        shelf.books.all()[0].title = "changed"
        shelves.clear()
    assert reused(function)[0].books.all()[0].title == "a"


def test_an_instance_in_a_reused_result_counts_as_read_during_that_call():
    Book.objects.create()
    function = computed(lambda: {"books": list(Book.objects.all())})
    warm(function)
    began = monotonic()
    (read,) = staleness.reads_of(reused(function)["books"][0])
    assert began <= read.began <= monotonic()


@pytest.mark.once
@pytest.mark.parametrize("result", [lambda: iter([1]), lambda: Hiding(1), lambda: lambda: 1])
def test_a_result_that_cannot_be_copied_is_not_kept(result):
    assert never_reused(computed(result)).reason.startswith("result can't be copied")


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda found: found.append(1)),
        (lambda: {"a": [1]}, lambda found: found["a"].pop()),
        (Book, lambda book: setattr(book, "title", "other")),
        (Book, lambda book: setattr(book, "discount", 5)),
        (lambda: Slotted(1), lambda found: setattr(found, "a", True)),
    ],
)
def test_a_function_that_changes_its_argument_runs_each_time(make, change):
    function = computed(change)
    assert never_reused(lambda: function(make())).reason == "changes its input: an argument"


@pytest.mark.once
def test_an_argument_that_cannot_be_keyed_is_named_and_can_have_a_stand_in():
    def path(number, request):
        return request.path * number

    request = RequestFactory().get
    plain, keyed = computed(path), computed(keys={"request": lambda request: request.path})(path)
    assert never_reused(lambda: plain(1, request("/a"))).reason == "can't be keyed: request (WSGIRequest)"
    assert [warm(lambda: keyed(2, request("/a"))), warm(lambda: keyed(2, request=request("/b")))] == [
        "/a/a",
        "/b/b",
    ]


@pytest.mark.once
def test_an_exception_is_raised_each_time():
    @computed
    def failing():
        raise KeyError("own")

    def call():
        with pytest.raises(KeyError, match="own"):
            failing()

    assert never_reused(call).reason == "exception: KeyError"


@pytest.mark.once
def test_the_language_and_the_time_zone_are_inputs():
    function = computed(lambda: (translation.gettext("Yes"), timezone.get_current_timezone_name()))
    for language, word, zone in [("de", "Ja", "UTC"), ("fr", "Oui", "UTC"), ("fr", "Oui", "Asia/Tokyo")]:
        with translation.override(language), timezone.override(zone):
            assert warm(function) == (word, zone)


HOLDERS = {
    "thread-local": (lambda value: setattr(in_thread, "tenant", value), lambda: in_thread.tenant),
    "asgiref": (lambda value: setattr(in_task, "tenant", value), lambda: in_task.tenant),
    "context variable": (in_context.set, in_context.get),
}


@pytest.mark.once
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tenant_that_a_project_keeps_for_its_thread_is_an_input(holder, transactional_db):
    choose, chosen = HOLDERS[holder]
    shelves = [Shelf.objects.create(name=name) for name in "ab"]
    function = computed(lambda: Shelf.objects.get(pk=chosen().pk).name)
    try:
        for shelf in shelves * 2:
            choose(shelf)
            assert [function(), warm(function)] == [shelf.name] * 2
        assert never_reused(computed(lambda: choose(Shelf(pk=next(numbers))) and None)).reason.startswith(
            "changes its"
        )
    finally:
        choose(None)


numbers = count(1000)


@pytest.mark.once
def test_a_request_id_in_a_thread_local_is_named_and_can_be_ignored(settings):
    function, name = computed(lambda: 1), f"{__name__}.in_thread.request_id"

    def call():
        in_thread.request_id = next(numbers)
        return function()

    try:
        assert never_reused(call).reason == f"thread's state differs: {name}"
        settings.CACHEGUARD = {**PATIENT, "COMPUTED_IGNORE": [name]}
        warm(call)
    finally:
        vars(in_thread).clear()


@pytest.mark.once
def test_a_function_that_reads_a_request_that_it_was_not_given_is_not_kept():
    requests = []
    function = computed(lambda: requests[-1].headers["X-A"])
    serve(lambda request: requests.append(request) or function())
    for number in range(4):
        assert page(path=f"/{number}/", headers={"X-A": "1"})() == "1"
    assert page(headers={"X-A": "2"})() == "2"


def test_an_async_function_is_reused_and_callers_share_its_runs():
    Book.objects.create(title="old")
    runs = []

    async def title():
        return (await Book.objects.aget()).title

    async def counted():
        runs.append(1)
        return await title()

    function = computed(counted)

    async def crowd():
        return await asyncio.gather(*(function() for _ in range(20)))

    with explain() as reads:
        assert async_to_sync(crowd)() == ["old"] * 20
    assert len(runs) == 2, "\n".join(map(str, reads))
    Book.objects.update(title="new")
    assert outcome(async_to_sync(function))[0] == "new"


@pytest.mark.once
@pytest.mark.parametrize(
    "misuse",
    [
        lambda: computed(60),
        lambda: computed(staticmethod(int)),
        lambda: computed(lambda: (yield)),
        lambda: computed(timeout=0),
        lambda: computed(keys={"b": str})(lambda a: a),
    ],
)
def test_a_misuse_is_refused_at_once(misuse):
    with pytest.raises((TypeError, ValueError), match="@computed"):
        misuse()
