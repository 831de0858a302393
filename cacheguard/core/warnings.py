import logging
import math

from cacheguard.core.clock import monotonic

logger = logging.getLogger("cacheguard")


class Warnings:
    """Keeps a warning that every read could give from flooding the log."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    def __call__(self, message: str, every: float = math.inf) -> None:
        """Log a message once, or once in `every` seconds."""
        if message not in self._warned or monotonic() - self._warned[message] > every:
            self._warned[message] = monotonic()
            logger.warning("%s", message)
