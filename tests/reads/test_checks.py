"""Misconfiguration is a system check that names its cause."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.core.checks import Tags, run_checks
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from cacheguard import conf
from tests.app.models import Item
from tests.reads.oracle import assert_not_served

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


def test_without_the_app_a_check_says_so_and_nothing_is_served(monkeypatch):
    monkeypatch.setattr(apps, "is_installed", lambda name: name != "cacheguard")
    assert [each.id for each in Item.check()] == ["cacheguard.E008"]
    assert_not_served(lambda: Item.objects.get(pk=1))
