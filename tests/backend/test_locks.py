import gc
import time

import pytest
import redis_lock
from redis.exceptions import LockError

from cacheguard.backend import RedisUnavailable, locks
from cacheguard.core.threads import keep_renewing
from tests.backend.support import DJANGO_REDIS, make, raw, together
from tools.servers import wait_until

pytestmark = pytest.mark.once


def count_under_lock(params):
    cache = make(params)
    lock = cache.lock("lock", sleep=0.002)  # one object for both threads, as django-redis allows

    def count():
        for _ in range(10):
            with lock:
                cache.set("count", cache.get("count", 0) + 1)

    together(2, count)


def test_it_excludes_threads_and_processes(params, children):
    for child in children:
        child.start(count_under_lock, params)
    for child in children:
        child.result()
    assert make(params).get("count") == 60


def test_it_is_under_the_prefix_and_expires(cache, params):
    with cache.lock("lock") as lock:
        assert isinstance(lock, redis_lock.Lock)
        assert (lock.owned(), cache.lock("lock").owned(), cache.lock("lock").locked()) == (True, False, True)
        assert 0 < raw(cache).ttl(f"{params['KEY_PREFIX']}:1:lock") <= 30
        assert make(params, KEY_PREFIX=f"{params['KEY_PREFIX']}x").lock("lock").acquire(blocking=False)
        lock.extend(100)
        assert cache.ttl("lock") > 100
        cache.clear()
        assert lock.owned()
    assert not lock.locked()


def test_a_wait_may_be_a_fraction_and_blocks_no_socket(on_single, single):
    cache = make(on_single)
    with cache.lock("lock") as held:
        began = time.monotonic()
        assert not cache.lock("lock", blocking_timeout=0.2).acquire()
        assert time.monotonic() - began >= 0.2
        assert "cmdstat_blpop" not in single.client().info("commandstats")
        with pytest.raises(LockError), cache.lock("lock", blocking=False):
            pass
        with pytest.raises(redis_lock.NotAcquired):
            cache.lock("lock").release()
        with pytest.raises(redis_lock.AlreadyAcquired):
            held.acquire()


def test_it_is_renewed_only_while_it_is_held(on_single, monkeypatch):
    cache, renewals = make(on_single), []
    monkeypatch.setattr(locks, "keep_renewing", lambda *arguments: renewals.append(arguments))
    held, plain = cache.lock("held", timeout=899.2), cache.lock("plain", timeout=30, auto_renewal=False)
    assert all(lock.acquire() for lock in (held, plain, cache.lock("dropped", timeout=30)))
    (renew, every, stop), (renew_dropped, *_) = renewals
    cache.expire("held", 100)
    assert (renew(), renew_dropped(), every) == (True, False, 300)
    assert (cache.ttl("held") > 800, held.lost.is_set(), stop.is_set()) == (True, False, False)
    held.release()
    assert stop.is_set()


@pytest.mark.parametrize("options", [{}, {"auto_renewal": False}])
def test_with_no_timeout_it_stays_held_when_its_object_and_its_thread_are_gone(
    on_single, monkeypatch, options
):
    monkeypatch.setattr(locks, "keep_renewing", lambda renew, _, stop: keep_renewing(renew, 0.01, stop))
    cache = make(on_single)
    assert together(1, lambda: cache.lock("job", **options).acquire()) == [True]
    gc.collect()
    cache.expire("job", 10)
    wait_until(lambda: cache.ttl("job") > 10, "a renewal")
    assert not cache.lock("job").acquire(blocking=False)
    cache.delete("job")  # which ends the renewals


def test_renewal_outlives_an_error_and_reports_a_loss(on_single, monkeypatch):
    monkeypatch.setattr(locks, "keep_renewing", lambda renew, _, stop: keep_renewing(renew, 0.01, stop))
    cache, attempts = make(on_single), []
    lock = cache.lock("lock", timeout=1000)
    extend = lock.extend_script

    def fail_once(**arguments):
        attempts.append(True)
        if len(attempts) == 1:
            raise RedisUnavailable
        return extend(**arguments)

    monkeypatch.setattr(locks.Lock, "extend_script", staticmethod(fail_once), raising=False)
    lock.acquire()
    wait_until(lambda: len(attempts) >= 2, "a second renewal")
    raw(cache).set(lock.name, "somebody else's")
    assert lock.lost.wait(30)
    with pytest.raises(LockError):
        lock.release()
    assert lock.locked()


def test_it_and_django_redis_exclude_each_other(on_single):
    new, old = make(on_single), make(on_single, BACKEND=DJANGO_REDIS)
    with new.lock("lock"):
        assert not old.lock("lock").acquire(blocking=False)
    with old.lock("lock"):
        assert not new.lock("lock").acquire(blocking=False)


def test_the_library_still_works_for_others(on_single):
    cache = make(on_single)
    with cache.lock("lock"), redis_lock.Lock(raw(cache), cache.key_prefix, expire=5) as theirs:
        assert theirs.locked()
    assert not theirs.locked()
