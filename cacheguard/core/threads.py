"""The background threads of a process. None of them outlives a fork."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from queue import Empty, Queue
from weakref import WeakSet

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Unserved

logger = logging.getLogger("cacheguard")

# A waiter looks again this often, in case its wake-up was lost.
POLL = 0.1


class _Forked(BaseException):
    """Unwinds a greenlet that a child inherited from its parent."""

    def __init__(self, resume: Callable[[], object]) -> None:
        self.resume = resume


def start_thread(target: Callable[[], object], name: str, daemon: bool = True) -> None:
    """Start a thread in an empty context.

    Free-threaded Python would give it a copy of its starter's context variables, such as a request's.
    """
    threading.Thread(target=Context().run, args=(target,), name=name, daemon=daemon).start()


class Loop:
    """Calls `step` again and again on a daemon thread, with a pause in between that `wake` cuts short.

    With None for a pause, it waits until it is woken.
    """

    def __init__(self, name: str, step: Callable[[], object], pause: float | None) -> None:
        self._name = f"cacheguard-{name}"
        self._step = step
        self._pause = pause
        self._woken = threading.Event()
        self._unstarted = threading.Lock()
        self._throw: Callable[[BaseException], object] | None = None
        self.stopped = False
        _loops.add(self)

    def start(self) -> None:
        if not self.stopped and self._unstarted.acquire(blocking=False):
            try:
                start_thread(self._run, self._name)
            except RuntimeError:  # the interpreter is exiting
                self.stopped = True

    def wake(self) -> None:
        self._woken.set()
        self.start()

    def stop(self) -> None:
        self.stopped = True
        self._woken.set()

    def _run(self) -> None:
        if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
            self._throw = sys.modules["gevent"].getcurrent().throw
        try:
            while not self.stopped:
                self._woken.clear()
                try:
                    self._step()
                except Exception:
                    logger.exception("Unexpected error in the thread %s.", self._name)
                self._woken.wait(self._pause)
        except _Forked as forked:
            # This never returns. Ending would run the clean-up of a thread that the child does not have.
            forked.resume()
        self._throw = None

    def halt_in_child(self) -> None:
        """A real thread is gone after a fork. Under gevent it is a greenlet, which would go on."""
        self.stopped = True
        if self._throw is not None:
            gevent, throw, self._throw = sys.modules["gevent"], self._throw, None
            _halted.append(throw)
            resume = gevent.getcurrent().switch
            # In case the greenlet waits for something as it unwinds.
            callback = gevent.get_hub().loop.run_callback(resume)
            throw(_Forked(lambda: resume() if callback.pending else gevent.get_hub().switch()))
            callback.stop()


_loops: WeakSet[Loop] = WeakSet()
# Keeps the halted greenlets from being collected, which would resume them.
_halted: list[object] = []


def halt_inherited() -> None:
    """In a forked child, stop every loop of the parent."""
    loops = list(_loops)
    for loop in loops:
        loop.stopped = True
    for loop in loops:
        loop.halt_in_child()


def keep_renewing(renew: Callable[[], bool], every: float, stop: threading.Event) -> None:
    """Call `renew` on a thread of its own, until it returns False or `stop` is set."""

    def step() -> None:
        if stop.wait(every) or not renew():
            loop.stop()

    loop = Loop("renewal", step, pause=0)
    loop.start()


class Workers:
    """A bounded pool for refreshes. A thread closes its database connections once it is idle."""

    THREADS = 2
    BACKLOG = 256
    IDLE_AFTER = 2.0

    def __init__(self) -> None:
        self._jobs: Queue[Callable[[], object] | None] = Queue()
        # One item for each job that is queued or running.
        self._unfinished: list[None] = []
        self._loops = [Loop(f"worker-{number}", self._work, pause=None) for number in range(self.THREADS)]

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def submit(self, job: Callable[[], object]) -> bool:
        if self._loops[0].stopped or len(self._unfinished) >= self.BACKLOG:
            return False
        self._unfinished.append(None)
        self._jobs.put(job)
        for loop in self._loops:
            loop.wake()
        return True

    def _work(self) -> None:
        try:
            with suppress(Empty):
                while (job := self._jobs.get(timeout=self.IDLE_AFTER)) and not self._loops[0].stopped:
                    self._run(job)
        finally:
            connections.close_all()

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except (Unserved, SynchronousOnlyOperation):  # heartbeat.py explains the second
            pass
        except Exception:
            logger.exception("A background refresh failed.")
            connections.close_all()
        finally:
            self._unfinished.pop()

    def stop(self) -> None:
        for loop in self._loops:
            loop.stop()
        for _ in self._loops:
            self._jobs.put(None)


class FillNotifier:
    """Wakes all of a process's waiters when any fill that one of them waits for ends."""

    def __init__(self) -> None:
        self.rings = 0
        self._condition = threading.Condition()

    def ring(self) -> None:
        with self._condition:
            self.rings += 1
            self._condition.notify_all()

    def wait(self, rings: int, timeout: float) -> None:
        """`rings` is the count from before the caller looked, so that no ring is missed."""
        with self._condition:
            self._condition.wait_for(lambda: self.rings != rings, timeout)

    def turns(self, timeout: float, pause: Callable[[float], float] | None = None) -> Iterator[None]:
        """Yield at once, and again whenever a fill may have ended, for `timeout` seconds.

        `pause` says how long to wait for a ring, from the time that has been waited so far.
        """
        began = monotonic()
        while True:
            rings = self.rings
            yield
            if (waited := monotonic() - began) >= timeout:
                return
            self.wait(rings, min(pause(waited) if pause else POLL, timeout - waited))
