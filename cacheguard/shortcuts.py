"""The switches of our shortcuts. A shortcut runs in place of Django's code, so it has to know that code.

`patches/table.py` says what each one skips. A shortcut is off while any of that is not as expected.
"""

from collections.abc import Callable, Collection, Iterable
from inspect import getattr_static
from typing import NamedTuple

from cacheguard.core.clock import monotonic
from cacheguard.schema import stock

# Every class that a shortcut has relied on is looked at again this often, in seconds.
REVIEW_EVERY = 0.1


class Skipped(NamedTuple):
    """Methods of one class that a shortcut runs in place of."""

    owner: type
    # None means all of them.
    names: Collection[str] | None = None
    but: Collection[str] = ()


class Shortcut:
    def __init__(self, name: str, *needs: "Shortcut") -> None:
        self.name = name
        self.needs = needs
        # Why it is off, or "" if it is on, as of the last look.
        self.cause = "the app is not ready"
        # Causes that were found when the patches were installed, and one that the settings give.
        self.faults: list[str] = []
        self.by_settings = ""
        self.skips: list[Skipped] = []
        # Live views of the attributes of a few classes, which are compared with `_seen` at every use.
        self._views: list[Iterable[object]] = []
        self._seen: list[object] = []

    def watch(self, classes: Iterable[type]) -> None:
        """A patch of one of these classes is then noticed at once, and any other soon after."""
        self._views = [vars(each).values() for each in classes]

    def look_again(self) -> None:
        """The switches no longer go by the code that this shortcut last saw."""
        self._seen = []

    def is_on(self) -> bool:
        """Ask before each use, since another package may patch Django at any time."""
        now: list[object] = []
        for attributes in self._views:
            now += attributes
        if now != self._seen or monotonic() > _watch.review_at:
            review()
            self._seen = now  # only now, or another thread would go by the old switches
        return not self.cause

    def causes(self) -> Iterable[str]:
        yield from (each.cause for each in self.needs)
        yield from (*self.faults, self.by_settings)
        for owner, names, but in self.skips:
            for name in sorted(stock.foreign_methods(owner).difference(but)):
                if names is None or name in names:
                    module = stock.foreign_module(getattr_static(owner, name))
                    yield f"{module or 'A package'} has patched {owner.__name__}.{name}"


SERVING = Shortcut("serving reads")
RECIPES = Shortcut("recipes", SERVING)
QUICK_HITS = Shortcut("quick hits", RECIPES)
KEY_HITS = Shortcut("quick hits by key", QUICK_HITS)
COMPUTED = Shortcut("computed output", SERVING)
NAMED_WRITES = Shortcut("naming the rows of a write")
ALL = (SERVING, RECIPES, QUICK_HITS, KEY_HITS, COMPUTED, NAMED_WRITES)


class _Watch:
    def __init__(self) -> None:
        self.review_at = float("inf")
        self.on_change: Callable[[], None] = lambda: None


_watch = _Watch()


def start(on_change: Callable[[], None]) -> None:
    _watch.on_change = on_change
    review()


def review() -> None:
    """Switch each shortcut on or off, and drop whatever was learned from code that has been replaced."""
    _watch.review_at = monotonic() + REVIEW_EVERY
    if stock.has_changed():
        _watch.on_change()
        for shortcut in ALL:
            shortcut.look_again()
    for shortcut in ALL:
        shortcut.cause = next(filter(None, shortcut.causes()), "")


def switched_off() -> dict[str, str]:
    """Return why each shortcut is off, by its name. One that is off only because another is, is left out."""
    review()
    return {
        each.name: each.cause for each in ALL if each.cause and not any(need.cause for need in each.needs)
    }
