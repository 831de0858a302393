"""Each fallback under each of its triggers, and the instances that they give."""

import pickle
import socket
from contextlib import contextmanager
from unittest import mock

import pytest
from django.db import OperationalError, connection, transaction
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path

from cacheguard import StaleInstanceError, Unavailable, is_stale, signals
from tests.app.models import Item, Place, Restaurant, Shelf
from tests.core.support import SlowReader, outcome, received, set_stock, stock
from tests.helpers import no_queries, runtime

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once

ONE_REBUILD = {"MAX_REBUILDS": 1}


class NoItems(Unavailable):
    pass


def placeholder(pk):
    return Item(pk=pk, name="placeholder", stock=-1)


@contextmanager
def cache_away(redis):
    redis.kill()
    runtime().lease.lapse()
    yield "redis away"


@contextmanager
def limit_hit(redis):
    reader = SlowReader(Item.objects.create().pk).started()
    try:
        yield "rebuild limit"
    finally:
        reader.finish()


@contextmanager
def database_down(redis):
    """The settings stay as they are, since other settings would name another database."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        gone = {"NAME": redis.directory / "no" / "file"} if connection.vendor == "sqlite" else {}
        connection.close()
        with mock.patch.dict(connection.settings_dict, gone, PORT=refusing.getsockname()[1]):
            nowhere = connection.get_connection_params()
        with mock.patch.object(connection, "get_connection_params", side_effect=nowhere.copy):
            yield "database down"


triggers = pytest.mark.parametrize(
    "trigger", [pytest.param(cache_away, marks=once), pytest.param(limit_hit, marks=once), database_down]
)


@pytest.fixture
def known(configure, pk):
    """Sets a fallback. This process has read the row, which has since changed and is not cached."""

    def known(fallback):
        configure(ONE_REBUILD, fallback=fallback)
        assert not is_stale(Item.objects.get(pk=pk))
        set_stock(pk, 2)

    return known


@triggers
def test_last_known_serves_what_this_process_read_last(known, redis, pk, trigger):
    known("last_known")
    with trigger(redis) as reason:
        assert outcome(pk) == (1, "fallback", reason)
        assert is_stale(Item.objects.filter(pk=pk).get())


@triggers
def test_a_callable_gives_the_default(known, redis, pk, trigger):
    known(placeholder)
    with trigger(redis) as reason:
        assert outcome(pk) == (-1, "fallback", reason)
        (item,) = Item.objects.filter(pk__in=[pk])
        assert (item.pk, item.name, is_stale(item)) == (pk, "placeholder", True)


@triggers
def test_an_exception_class_is_raised(known, redis, pk, trigger):
    known(NoItems)
    with trigger(redis) as reason, pytest.raises(NoItems, match=rf"app\.Item is unavailable: {reason}"):
        stock(pk)


@once
def test_core_data_falls_through_to_the_database(known, redis, pk):
    known(None)
    with cache_away(redis):
        assert outcome(pk) == (2, "database", "redis away")
        assert not is_stale(Item.objects.get(pk=pk))


@pytest.mark.parametrize("fallback", [None, "last_known"])
def test_with_nothing_to_stand_in_the_databases_own_error_is_raised(known, redis, pk, fallback):
    known(fallback)
    with database_down(redis), pytest.raises(OperationalError):
        stock(pk + 1)


@once
def test_a_row_that_is_not_known_is_read_from_the_database_and_then_known(configure, redis, pk):
    configure(fallback="last_known")
    redis.kill()
    assert outcome(pk) == (1, "database", "redis away")
    assert outcome(pk) == (1, "fallback", "redis away")


@once
def test_a_row_last_seen_missing_is_not_brought_back(known, redis, pk):
    known("last_known")
    Item.objects.filter(pk=pk).delete()
    with pytest.raises(Item.DoesNotExist):
        stock(pk)
    with cache_away(redis), pytest.raises(Item.DoesNotExist):
        stock(pk)


@once
def test_a_callable_may_say_that_there_is_no_row(known, redis, pk):
    known(lambda pk: None)
    with cache_away(redis), no_queries(), pytest.raises(Item.DoesNotExist):
        stock(pk)


@once
def test_a_default_never_stands_in_for_a_filtered_lookup(known, redis, pk):
    known(placeholder)
    with cache_away(redis):
        assert Item.objects.get(pk=pk, active=True).stock == 2
        assert not Item.objects.filter(pk=pk, active=False)


@once
def test_defaults_never_outnumber_a_slice(known, redis, pk):
    known(placeholder)
    with cache_away(redis):
        assert len(Item.objects.filter(pk__in=[pk, pk + 1, pk + 2])[:1]) == 1


@once
def test_a_parents_default_never_stands_in_for_a_child(configure, redis):
    place, restaurant = Place.objects.create(), Restaurant.objects.create(stars=3)
    policy = {"fallback": lambda pk: Place(pk=pk)}
    with override_settings(CACHEGUARD={"MODELS": {"app.Place": policy}}), cache_away(redis):
        assert is_stale(Place.objects.get(pk=place.pk))
        assert Restaurant.objects.get(pk=restaurant.pk).stars == 3
        assert not hasattr(place, "restaurant")


@pytest.mark.databases("postgresql", "mariadb")
def test_a_transaction_sees_its_own_write_in_place_of_a_fallback(configure, redis):
    configure(fallback="last_known")
    pk = Item.objects.create(slug="lamp", stock=1).pk
    Item.objects.get(slug="lamp")
    with cache_away(redis), transaction.atomic():
        set_stock(pk, 2)
        assert Item.objects.get(slug="lamp").stock == 2


@once
def test_every_fallback_is_signalled_and_one_is_logged(known, redis, pk, caplog):
    known(placeholder)
    with cache_away(redis), received(signals.degraded) as seen:
        stock(pk)
        stock(pk)
    assert seen == [{"model": Item, "reason": "redis away"}] * 2
    assert caplog.messages.count("app.Item is degraded: redis away.") == 1


@once
@pytest.mark.parametrize("fallback", ["last_known", placeholder])
def test_a_stand_in_refuses_to_write_old_values_back(known, redis, pk, fallback):
    known(fallback)
    with cache_away(redis):
        item = pickle.loads(pickle.dumps(Item.objects.get(pk=pk)))
    item.name = "new"
    for fields in (None, ["name", "stock"]):
        with pytest.raises(StaleInstanceError, match="stock"):
            item.save(update_fields=fields)
    item.save(update_fields=["name"])
    item.refresh_from_db()
    assert (item.name, item.stock, is_stale(item)) == ("new", 2, False)
    item.save()


@once
def test_what_was_joined_is_stale_too_but_not_the_callers_own_instance(configure, redis):
    configure(fallback="last_known")
    shelf = Shelf.objects.create()
    pk = Item.objects.create(shelf=shelf).pk
    reads = [lambda: shelf.items.get(pk=pk), lambda: Item.objects.select_related("shelf").get(pk=pk)]
    for read in reads:
        read()
    with cache_away(redis):
        through_shelf, joined = (read() for read in reads)
    assert all(map(is_stale, [through_shelf, joined, joined.shelf]))
    assert not is_stale(shelf)


urlpatterns = [path("<int:pk>/", lambda request, pk: HttpResponse(str(stock(pk))))]


@once
def test_the_middleware_answers_503_for_a_refused_read_and_hides_no_other_error(known, settings, redis, pk):
    settings.ROOT_URLCONF = __name__
    settings.MIDDLEWARE = ["cacheguard.middleware.UnavailableMiddleware"]
    known(NoItems)
    assert Client().get(f"/{pk}/").content == b"2"
    with pytest.raises(Item.DoesNotExist):
        Client().get(f"/{pk + 1}/")
    with cache_away(redis):
        response = Client().get(f"/{pk}/")
    assert (response.status_code, response["Retry-After"], response["Cache-Control"]) == (
        503,
        "1",
        "no-store",
    )


@once
def test_the_middleware_answers_503_for_a_policys_exception_of_any_class(known, settings, redis, pk):
    settings.ROOT_URLCONF = __name__
    settings.MIDDLEWARE = ["cacheguard.middleware.UnavailableMiddleware"]
    known(LookupError)
    with cache_away(redis):
        assert Client().get(f"/{pk}/").status_code == 503
