"""The background threads of a process."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from django.db import connections

from cacheguard.core.errors import Unserved

logger = logging.getLogger("cacheguard")

# A waiter looks again this often, in case its wake-up was lost.
POLL = 0.1


class Loop:
    """Calls `step` again and again on a daemon thread, with a pause in between that `wake` cuts short."""

    def __init__(self, name: str, step: Callable[[], object], pause: float) -> None:
        self._thread = threading.Thread(target=self._run, name=f"cacheguard-{name}", daemon=True)
        self._step = step
        self._pause = pause
        self._woken = threading.Event()
        self._unstarted = threading.Lock()
        self.stopped = False

    def start(self) -> None:
        if self._unstarted.acquire(blocking=False):
            try:
                self._thread.start()
            except RuntimeError:  # the interpreter is exiting
                self.stopped = True

    def wake(self) -> None:
        self._woken.set()
        self.start()

    def stop(self) -> None:
        self.stopped = True
        self._woken.set()

    def _run(self) -> None:
        while not self.stopped:
            self._woken.clear()
            try:
                self._step()
            except Exception:
                logger.exception("Unexpected error in the thread %s.", self._thread.name)
            self._woken.wait(self._pause)


class Workers:
    """A bounded pool for refreshes. It holds no database connection between jobs."""

    THREADS = 2
    BACKLOG = 256

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(self.THREADS, thread_name_prefix="cacheguard-worker")
        self._places = threading.Semaphore(self.BACKLOG)

    def submit(self, job: Callable[[], object]) -> bool:
        if not self._places.acquire(blocking=False):
            return False
        try:
            self._pool.submit(self._run, job)
        except RuntimeError:  # shut down
            return False
        return True

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Unserved:
            pass
        except Exception:
            logger.exception("A background refresh failed.")
        finally:
            self._places.release()
            connections.close_all()

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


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

    def turns(self, timeout: float) -> Iterator[None]:
        """Yield at once, and again whenever a fill may have ended, for `timeout` seconds."""
        deadline = monotonic() + timeout
        while True:
            rings = self.rings
            yield
            if (left := deadline - monotonic()) <= 0:
                return
            self.wait(rings, min(POLL, left))
