from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Barrier, Event
from unittest import mock

from django.conf import settings
from django.utils.module_loading import import_string

from cacheguard.backend import computing
from cacheguard.backend.computing import Computation
from cacheguard.core.runtime import runtime_for
from tests.helpers import PATIENT

BACKEND = "cacheguard.backend.GuardedCache"
DJANGO_REDIS = "django_redis.cache.RedisCache"


def slots_that_wait(seconds):
    """For `computing._SLOTS`: how long a holder may be silent before it is given up for dead."""
    return replace(computing._SLOTS, policy=replace(computing._SLOTS.policy, wait=seconds))


def be_patient():
    settings.CACHEGUARD = PATIENT
    computing.SILENCE, computing._SLOTS = 60, slots_that_wait(60)


def make(params, options=(), **changes):
    """A backend, made as Django makes it."""
    params = {**params, **changes, "OPTIONS": {**params["OPTIONS"], **dict(options)}}
    return import_string(params.pop("BACKEND"))(params.pop("LOCATION"), params)


def raw(cache):
    return cache.client.get_client()


def breaker_is_open(params):
    return runtime_for(params).breaker.is_open


def never():
    raise AssertionError("It was computed.")


def together(count, function):
    barrier = Barrier(count)

    def run(_):
        barrier.wait(30)
        return function()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@contextmanager
def waiting():
    """Yields an event that is set once a caller has waited for another's computation."""
    waited, pause = Event(), Computation._pause

    def note(self):
        waited.set()
        return pause(self)

    with mock.patch.object(Computation, "_pause", note):
        yield waited
