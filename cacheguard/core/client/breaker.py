import logging
import threading
from collections.abc import Callable
from time import monotonic

from cacheguard import signals

logger = logging.getLogger("cacheguard")


class Breaker:
    """Opens at the first failure. The watchdog's probe closes it, so no request pays for probing."""

    def __init__(self, alias: str, on_open: Callable[[], None]) -> None:
        self.alias = alias
        self._on_open = on_open
        self.is_open = False
        self.cause = ""
        self.changed = 0.0
        self._lock = threading.Lock()

    def open(self, error: BaseException) -> None:
        if self._switch(True):
            # A server that doesn't know AUTH or HELLO quotes their arguments.
            self.cause = f"{type(error).__name__}: {error}".partition(", with args beginning with")[0]
            self._on_open()
            logger.warning("The breaker of cache %r opened. %s", self.alias, self.cause)
            signals.breaker_opened.send_robust(None, alias=self.alias, cause=self.cause)

    def close(self) -> None:
        if self._switch(False):
            logger.warning("The breaker of cache %r closed: Redis answers again.", self.alias)
            signals.breaker_closed.send_robust(None, alias=self.alias)

    def _switch(self, is_open: bool) -> bool:
        with self._lock:
            if self.is_open == is_open:
                return False
            self.changed = monotonic()
            self.is_open = is_open
            return True
