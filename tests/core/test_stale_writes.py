"""Django's own code decides no write by a value that may be out of date."""

from unittest import mock

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.contenttypes.fields import GenericRelation
from django.db.models import CASCADE
from django.db.models.signals import pre_delete
from django.test import Client, override_settings
from django.test.utils import isolate_apps
from django.urls import path

from cacheguard import Unavailable
from tests.app.models import Item, Shelf
from tests.core.support import received, stock

once = pytest.mark.once
# On SQLite a transaction reads a snapshot, and so never from the cache.
in_transactions = pytest.mark.databases("postgresql", "mariadb")


class ItemAdmin(admin.ModelAdmin):
    list_display = ["name", "stock"]
    list_editable = ["stock"]


site = admin.AdminSite()
site.register(Item, ItemAdmin)
urlpatterns = [path("", site.urls)]


def placeholder(pk):
    return Item(pk=pk, name="placeholder")


@pytest.fixture
def browser(configure, settings):
    """An administrator's."""
    settings.ROOT_URLCONF = __name__
    browser = Client()
    browser.force_login(User.objects.create(is_staff=True, is_superuser=True))
    return browser


@pytest.fixture
def base_manager():
    """As with `Meta.base_manager_name = "objects"`."""
    with mock.patch.dict(vars(Item._meta), base_manager=Item.objects):
        yield


@pytest.fixture(params=["last_known", Unavailable])
def shelf(request, configure):
    configure(fallback=request.param, queries=True)
    return Shelf.objects.create()


def shelved(shelf):
    return list(Item.objects.uncached().filter(shelf=shelf).values_list("pk", flat=True))


@in_transactions
def test_setting_a_relation_goes_by_its_present_members(shelf, redis):
    first, second = Item.objects.create(shelf=shelf), Item.objects.create()
    list(shelf.items.all())
    redis.kill()
    for item in (second, first):
        shelf.items.set([item])
        assert shelved(shelf) == [item.pk]


@in_transactions
def test_clearing_a_relation_one_by_one_goes_by_its_present_members(shelf, redis):
    Item.objects.create(shelf=shelf)
    list(shelf.items.all())
    Item.objects.create(shelf=shelf)
    redis.kill()
    shelf.items.clear(bulk=False)
    assert shelved(shelf) == []
    assert shelf.items.clear.alters_data


@once
def test_a_cascade_goes_by_the_present_rows(shelf, redis, base_manager):
    moved = Item.objects.create(shelf=shelf)
    list(Item.objects.filter(shelf__in=[shelf]).only("id"))
    Item.objects.update(shelf=None)
    redis.kill()
    relation = Item._meta.get_field("shelf").remote_field
    with mock.patch.object(relation, "on_delete", CASCADE):
        shelf.delete()
    assert Item.objects.uncached().filter(pk=moved.pk).exists()


@once
@isolate_apps("tests.app")
def test_a_generic_cascade_needs_no_cache(configure, redis):
    class LoggedShelf(Shelf):
        entries = GenericRelation(LogEntry)

        class Meta:
            app_label, proxy = "app", True

    with override_settings(
        CACHEGUARD={"MODELS": {"admin.LogEntry": {"fallback": Unavailable, "queries": True}}}
    ):
        shelf = LoggedShelf.objects.create()
        shelf.entries.create(user=User.objects.create(), action_flag=1)
        redis.kill()
        # A receiver makes Django fetch the rows that it deletes.
        with mock.patch.dict(vars(LogEntry._meta), base_manager=LogEntry.objects), received(pre_delete):
            assert shelf.delete()[1]["admin.LogEntry"] == 1


@once
def test_a_save_asks_the_database_whether_its_row_exists(shelf, redis, base_manager):
    item = Item.objects.create()
    with mock.patch.object(Item._meta, "select_on_save", True):
        item.save()
        Item.objects.all().delete()
        redis.kill()
        item.save()
    assert Item.objects.uncached().count() == 1


@once
def test_the_admins_list_edits_a_model_with_max_stale(configure, pk, browser):
    configure(max_stale=5)
    data = {"form-TOTAL_FORMS": 1, "form-INITIAL_FORMS": 1, "form-0-id": pk, "form-0-stock": 7, "_save": ""}
    assert browser.post("/app/item/", data).status_code == 302
    assert stock(pk) == 7


@once
def test_the_admins_form_never_offers_a_stand_in_for_saving(configure, redis, pk, browser):
    configure(fallback=placeholder)
    redis.kill()
    response = browser.get(f"/app/item/{pk}/change/")
    assert response.context_data["adminform"].form.initial["name"] == "item"
