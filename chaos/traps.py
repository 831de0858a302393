"""Stops this process at the worst moments, which a signal from outside would hardly ever hit."""

import signal
import threading
from typing import Any, Literal
from unittest.mock import patch

from chaos.catalogue import BUSY

# A writer just before and just after its COMMIT; a reader between its SELECT and its store.
Point = Literal["locked", "committed", "selected", "selected a busy item"]

# The signal that this process sends itself when it next passes a point.
armed: dict[Point, int] = {}


def _passing(point: Point) -> None:
    if number := armed.pop(point, None):
        signal.raise_signal(number)  # to this thread, which after os.kill() would run on for a moment


def _passing_on_command(point: Point) -> None:
    """The main thread's write is to rows that are read often and seldom written, where harm would show."""
    if threading.current_thread() is threading.main_thread():
        _passing(point)


def install() -> None:
    from cacheguard.core.runtime.write_lock import WriteLock
    from cacheguard.core.slots.commands import Slots

    acquire, release, store = WriteLock.acquire, WriteLock.release, Slots.store

    def trapped_acquire(*args: Any, **kwargs: Any) -> object:
        result = acquire(*args, **kwargs)
        _passing_on_command("locked")
        return result

    def trapped_release(*args: Any, **kwargs: Any) -> object:
        _passing_on_command("committed")
        return release(*args, **kwargs)

    def trapped_store(
        slots: Slots, source: Any, payloads: dict[str, bytes], *args: Any, **kwargs: Any
    ) -> object:
        _passing("selected")
        if source.label == "chaos.Item" and any(payloads.get(str(pk)) for pk in BUSY):
            _passing("selected a busy item")
        return store(slots, source, payloads, *args, **kwargs)

    patch.multiple(WriteLock, acquire=trapped_acquire, release=trapped_release).start()
    patch.object(Slots, "store", trapped_store).start()
