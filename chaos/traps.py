"""Stops this process at the worst moments, which a signal from outside would hardly ever hit."""

import os
import random
import time
from typing import Any, Literal
from unittest.mock import patch

Point = Literal["locked", "committed", "selected"]

# So many fills are slow, so that writes overtake them.
SLOW_SHARE = 0.03
SLOW_SECONDS = 0.05

# The signal that this process sends itself when it next passes a point.
armed: dict[Point, int] = {}


def _passing(point: Point) -> None:
    if signal := armed.pop(point, None):
        os.kill(os.getpid(), signal)


def install() -> None:
    from cacheguard.core.slots import Slots
    from cacheguard.core.writing import WriteLock

    acquire, release, store = WriteLock.acquire, WriteLock.release, Slots.store

    def trapped_acquire(*args: Any, **kwargs: Any) -> object:
        result = acquire(*args, **kwargs)
        _passing("locked")
        return result

    def trapped_release(*args: Any, **kwargs: Any) -> object:
        _passing("committed")
        return release(*args, **kwargs)

    def trapped_store(*args: Any, **kwargs: Any) -> object:
        _passing("selected")
        if random.random() < SLOW_SHARE:
            time.sleep(SLOW_SECONDS)
        return store(*args, **kwargs)

    patch.multiple(WriteLock, acquire=trapped_acquire, release=trapped_release).start()
    patch.object(Slots, "store", trapped_store).start()
