"""Keeps a lock or a fill token alive while its holder works."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress


def keep_renewing(renew: Callable[[], bool], every: float, stop: threading.Event) -> None:
    """Call `renew` on a thread of its own, until it returns False or `stop` is set."""
    pid = os.getpid()  # under gevent, the thread is a greenlet, which a forked child inherits

    def run() -> None:
        while not stop.wait(every) and os.getpid() == pid and renew():
            pass

    with suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=run, name="cacheguard-renewal", daemon=True).start()
