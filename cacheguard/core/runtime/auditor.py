"""Runs one database's audits on a thread of their own, so that a stalled one holds up nothing else."""

import threading
from collections.abc import Callable

from cacheguard.core.threads import Loop


class Auditor:
    def __init__(self, audit: Callable[[], object], on_late_end: Callable[[], object]) -> None:
        self._audit = audit
        self._on_late_end = on_late_end
        self._is_awaited = False
        self._idle = threading.Event()
        self._idle.set()
        self._loop = Loop("audit", self._step, pause=None)

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def run(self, timeout: float) -> None:
        """Begin an audit, and wait for its end, but no longer than `timeout`."""
        self._is_awaited = True
        self._idle.clear()
        self._loop.wake()
        if self._loop.stopped:  # the interpreter is exiting
            self._idle.set()
        self._is_awaited = self._idle.wait(timeout)

    def stop(self) -> None:
        self._loop.stop()

    def _step(self) -> None:
        if self.is_busy:
            try:
                self._audit()
            finally:
                self._idle.set()
            if not self._is_awaited:
                self._on_late_end()
