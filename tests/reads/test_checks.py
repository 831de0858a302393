"""Misconfiguration is a system check that names its cause."""

import subprocess
import sys
from datetime import timedelta

import pytest
from django.core.checks import Tags, run_checks
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from cacheguard import conf
from cacheguard.schema.tables import registry
from tests.app.models import Item, Sale
from tests.processes import ROOT

pytestmark = pytest.mark.once


def messages():
    found = run_checks(tags=[Tags.caches])
    return {each.id: str(each) for each in found if each.id.startswith("cacheguard.")}


def errors():
    return {name: text for name, text in messages().items() if ".E" in name}


def test_right_settings_raise_no_error(settings):
    settings.CACHEGUARD = {"EXPIRY": timedelta(hours=1), "DATABASES": ["other"], "MODELS": {"auth.User": {}}}
    assert errors() == {}
    assert conf.policy().expiry == 3600


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ([], "E001", "must be a dict"),
        ({"EXPIRE": 5}, "E001", "Did you mean EXPIRY?"),
        ({"EXPIRY": -1}, "E001", "EXPIRY must be seconds"),
        ({"TIMEOUT": float("nan")}, "E001", "TIMEOUT must be seconds"),
        ({"QUERIES": "yes"}, "E001", "True or False"),
        ({"MAX_ROWS": True}, "E001", "a whole number"),
        ({"MAX_STALE": 5}, "E001", "only be set for one model"),
        ({"MODELS": ["auth.User"]}, "E001", "a dict such as"),
        ({"MODELS": {5: {}}}, "E001", "a dict such as"),
        ({"DATABASES": "other"}, "E001", "a list of aliases"),
        ({"CACHE": "redis://:secret@127.0.0.1"}, "E002", "one of ['default']"),
        ({"DATABASES": ["nowhere"]}, "E005", "'nowhere'"),
        ({"MODELS": {"User": {}}}, "E006", "'User'"),
        ({"MODELS": {"nowhere.*": {}}}, "E006", "'nowhere.*', which matches no installed model"),
        ({"MODELS": {"app.Item": {"wait": -1}}}, "E007", "wait must be seconds"),
        ({"MODELS": {"app.Item": {"timeout": 1}}}, "E007", "set CACHEGUARD['TIMEOUT']"),
        ({"MODELS": {"app.Item": {"fallback": dict}}}, "E007", "an exception class"),
    ],
)
def test_a_wrong_option_is_named(settings, options, code, cause):
    settings.CACHEGUARD = options
    found = errors()
    assert list(found) == [f"cacheguard.{code}"]
    assert cause in found[f"cacheguard.{code}"]
    assert "secret" not in str(found)
    settings.CACHEGUARD = {}


def test_a_wrong_argument_of_a_manager_is_named(settings, monkeypatch):
    monkeypatch.setattr(Item.objects, "policy_options", {"querys": True})
    settings.CACHEGUARD = {}
    assert "app.Item: (cacheguard.E007) Its policy: unknown option 'querys'" in errors()["cacheguard.E007"]
    with pytest.raises(ImproperlyConfigured, match=r"Did you mean queries\?"):
        Item.objects.get(pk=1)


def errors_with_cache(cache):
    with override_settings(CACHES={"default": cache}):
        return errors()


def test_a_wrong_backend_is_named_but_not_under_tests(spawn):
    memory = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    assert "LocMemCache" in spawn().call(errors_with_cache, memory)["cacheguard.E003"]
    assert errors_with_cache(memory) == {}


def test_a_wrong_location_is_named_without_its_password():
    found = errors_with_cache(
        {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": "//:secret@127.0.0.1"}
    )
    assert list(found) == ["cacheguard.E004"]
    assert "secret" not in str(found)


def test_a_model_that_cannot_be_cached_is_a_warning():
    assert messages()["cacheguard.W001"].startswith("zoo.Slogan: ")


WITHOUT_THE_APP = """
import django
from django.conf import settings
from django.db import connection

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(INSTALLED_APPS=["tests.app"], DATABASES={"default": database}, DEBUG=True)
django.setup()
from tests.app.models import Shelf

with connection.schema_editor() as editor:
    editor.create_model(Shelf)
connection.queries_log.clear()
counts = [Shelf.objects.all().count() + Shelf.objects.count() for _ in range(3)]
print(Shelf.check()[0].id, counts, len(connection.queries))
"""


def test_without_the_app_a_check_says_so_and_nothing_is_served():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_APP], cwd=ROOT, text=True)
    assert printed == "cacheguard.E008 [0, 0, 0] 6\n"


def guarded(settings, models):
    settings.CACHEGUARD = {"MODELS": models}
    assert errors() == {}
    return {model._meta.label: options for model, options in registry().guarded.items()}


def test_the_most_specific_entry_of_models_wins(settings):
    listed = {
        "*": {"queries": True},
        "auth.*": {"wait": 1},
        "auth.group": None,
        "admin.*": None,
        "app.Book": None,
    }
    found = guarded(settings, listed)
    assert found["app.Sale"] == found["contenttypes.ContentType"] == {"queries": True}
    assert found["auth.User"] == {"wait": 1}
    assert found["app.Item"] == {"queries": True}  # its manager says nothing of it
    assert found.keys().isdisjoint({"auth.Group", "admin.LogEntry", "app.Book"})


def test_a_star_passes_over_sessions_and_what_cannot_be_cached(settings, monkeypatch):
    monkeypatch.setattr(Sale._meta, "managed", False)
    found = guarded(settings, {"*": {}})
    assert found.keys().isdisjoint({"sessions.Session", "app.Sale", "cacheguard.Dashboard"})
    assert "sessions.Session" in guarded(settings, {"sessions.*": {}})
