import threading
from collections.abc import Callable
from contextlib import suppress


def keep_renewing(renew: Callable[[], bool], every: float, stop: threading.Event) -> None:
    """Call `renew` on a thread of its own, until it returns False or `stop` is set."""

    def run() -> None:
        while not stop.wait(every) and renew():
            pass

    with suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=run, name="cacheguard-renewal", daemon=True).start()
