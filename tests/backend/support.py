from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, Event
from unittest import mock

from django.conf import settings
from django.utils.module_loading import import_string

from cacheguard.backend import computing
from cacheguard.backend.computing import Computation, Turn
from tests.helpers import PATIENT

BACKEND = "cacheguard.backend.GuardedCache"
DJANGO = "django.core.cache.backends.redis.RedisCache"
DJANGO_REDIS = "django_redis.cache.RedisCache"


def be_patient():
    settings.CACHEGUARD = PATIENT
    computing.SILENCE = 60


def make(params, options=(), **changes):
    """A backend, made as Django makes it."""
    params = {**params, **changes, "OPTIONS": {**params["OPTIONS"], **dict(options)}}
    return import_string(params.pop("BACKEND"))(params.pop("LOCATION"), params)


def raw(cache):
    return cache.client.get_client()


def store_of(cache):
    return cache._guarded.servers()[0].store


def breaker_is_open(params):
    return bool(store_of(make(params)).open_breakers())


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
    waited, take_turn = Event(), Computation._take_turn

    def note(self):
        if (turn := take_turn(self)) is Turn.WAIT:
            waited.set()
        return turn

    with mock.patch.object(Computation, "_take_turn", note):
        yield waited
