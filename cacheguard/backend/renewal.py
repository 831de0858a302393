"""Keeps a lock or a fill token alive while its holder works."""

import threading
from collections.abc import Callable

from cacheguard.core.threads import Loop


def keep_renewing(renew: Callable[[], bool], every: float, stop: threading.Event) -> None:
    """Call `renew` on a thread of its own, until it returns False or `stop` is set."""

    def step() -> None:
        if stop.wait(every) or not renew():
            loop.stop()

    loop = Loop("renewal", step, pause=0)
    loop.start()
