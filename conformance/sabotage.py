"""Faults to put into cacheguard, to show that a run notices them."""

from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Sabotage(NamedTuple):
    target: str
    wrapper: Callable[[Function], Function]


def _keeping_first_values(follow: Function) -> Function:
    first: dict[object, object] = {}
    return lambda key, values, new: follow(key, values, first.setdefault(key, new))


def _locking_nothing(_: Function) -> Function:
    return lambda *_: set()


def _changing_text(encode: Function) -> Function:
    return lambda row: encode(tuple(each.swapcase() if type(each) is str else each for each in row))


# Each shows only if the tests really meet reused recipes, hits after writes, and hits in Redis.
SABOTAGES = {
    "recipes": Sabotage("cacheguard.recipes.recipe:follow", _keeping_first_values),
    "writes": Sabotage("cacheguard.dependencies:SlotNames.locked_by", _locking_nothing),
    "redis": Sabotage("cacheguard.schema.codec:encode", _changing_text),
}
