"""The helper that the race tests stand on."""

import os

import pytest
from django.contrib.auth.models import Group
from django.core.cache import cache

from tests.helpers import PATIENT, be_patient
from tests.processes import ChildError, pause


def get_group(name):
    return Group.objects.get(name=name)


def remember(key, value):
    cache.set(key, value)


def pause_twice():
    pause("first")
    pause("second")
    return "done"


def test_a_child_shares_the_database_and_redis(spawn, settings):
    settings.CACHEGUARD = PATIENT
    group = Group.objects.create(name="buyers")
    child = spawn()
    child.call(be_patient)
    assert child.call(get_group, "buyers") == group
    child.call(remember, "greeting", "hello")
    assert cache.get("greeting") == "hello"


@pytest.mark.once
def test_an_exception_is_raised_in_the_parent_and_the_child_goes_on(spawn):
    child = spawn()
    with pytest.raises(Group.DoesNotExist, match="in get_group"):
        child.call(get_group, "nobody")
    assert child.call(os.getpid) == child.pid


@pytest.mark.once
def test_a_child_moves_only_when_it_is_let(spawn):
    child = spawn()
    child.start(pause_twice)
    child.wait_at("first")
    child.freeze()
    child.resume()
    with pytest.raises(TimeoutError):
        child.wait_at("second", timeout=0.1)
    child.thaw()
    child.wait_at("second")
    with pytest.raises(TimeoutError):
        child.result(timeout=0.1)
    child.resume()
    assert child.result() == "done"


@pytest.mark.once
def test_a_death_is_reported(spawn):
    with pytest.raises(ChildError, match="status 3"):
        spawn().call(os._exit, 3)
