"""Explores every interleaving of the two ways in which a writer goes beyond lock, COMMIT, unlock.

There is one row, whose value is a version number. A stored value is good while its stamp is the table's
generation. Each rule can be taken out, and the search must then find a stale value.
"""

from typing import NamedTuple

import pytest

pytestmark = pytest.mark.once


class State(NamedTuple):
    row: int = 0
    row_holder: str | None = None  # who has the database's row lock
    value: tuple | None = (0, 0)  # in the slot: a version and its stamp
    token: bool = False
    locks: frozenset = frozenset()
    may_store: tuple | None = None  # the writer that may store, and the stamp of the value that it dropped
    generation: int = 0
    is_table_locked: bool = False
    is_recorded: bool = False  # a write from outside awaits the audit
    steps: tuple = ()

    def at(self, actor, *step, **changes):
        steps = tuple((name, step if name == actor else old) for name, old in self.steps)
        return self._replace(steps=steps, **changes)

    def revoked(self):
        return self._replace(value=None, token=False, may_store=None)

    def locked_by(self, writer):
        return self.revoked()._replace(locks=self.locks | {writer})

    def unlocked_by(self, writer):
        return self.revoked()._replace(locks=self.locks - {writer})


def saver(s, me, step, without):
    """UPDATE ... RETURNING, lock, COMMIT, then unlock and store."""
    match step:
        case () if s.row_holder is None:
            yield s.at(me, "lock", s.row + 1, row_holder=me)
        case ("lock", returned):
            yield s.locked_by(me).at(me, "commit", returned, s.value, may_store=s.value and (me, s.value[1]))
        case ("commit", returned, dropped):
            yield s.at(me, "unlock", returned, dropped, row=returned, row_holder=None)
        case ("unlock", returned, dropped):
            stores = dropped if without == "untouched slot" else s.may_store and s.may_store[0] == me
            stamp = s.generation if without == "old stamp" else dropped and dropped[1]
            yield s.unlocked_by(me).at(me, "done", value=(returned, stamp) if stores else None)
    if step and step[0] != "done":  # it dies: the database rolls back, and its lock runs out
        holder = None if s.row_holder == me else s.row_holder
        yield s.at(me, "done", row_holder=holder, locks=s.locks - {me})


def seller(s, me, step, without):
    """Lock, then two statements that commit by themselves, then unlock."""
    match step:
        case ():
            yield s.locked_by(me).at(me, "sell", 2)
        case ("sell", 0):
            yield s.unlocked_by(me).at(me, "done")
        case ("sell", left):
            if s.row_holder is None:
                yield s.at(me, "sell", left - 1, row=s.row + 1)
            yield s.at(me, "dead")  # while its statement waits for the row
        case ("dead",):
            if s.row_holder is None and (me in s.locks or without == "time limit"):
                yield s.at(me, "done", row=s.row + 1)
            yield s._replace(locks=s.locks - {me})


def bulk_writer(s, me, step, without):
    """Changes the row, and locks only the table's generation."""
    match step:
        case () if s.row_holder is None:
            yield s.at(me, "lock", row_holder=me)
        case ("lock",):
            yield s.at(me, "commit", is_table_locked=True, generation=s.generation + 1)
        case ("commit",):
            yield s.at(me, "unlock", row=s.row + 1, row_holder=None)
        case ("unlock",):
            yield s.at(me, "done", is_table_locked=False, generation=s.generation + 1)


def outsider(s, me, step, without):
    match step:
        case () if s.row_holder is None:
            yield s.at(me, "audit", row=s.row + 1, is_recorded=True)
        case ("audit",):
            yield s.revoked().at(me, "done", is_recorded=False)


def reader(s, me, step, without):
    match step:
        case () if not (s.locks or s.is_table_locked or is_served(s)):
            yield s.at(me, "select", s.generation, token=True)
        case ("select", stamp):
            yield s.at(me, "store", s.row, stamp)
        case ("store", row, stamp):
            yield s.at(me, value=(row, stamp) if s.token else s.value, token=False)


def is_served(s):
    return s.value is not None and s.value[1] == s.generation and not s.is_table_locked


def finds_a_stale_value(*actors, without=None):
    named = {f"{actor.__name__} {number}": actor for number, actor in enumerate((*actors, reader))}
    todo = [State(steps=tuple((name, ()) for name in named))]
    seen = set(todo)
    while todo:
        s = todo.pop()
        if is_served(s) and s.value[0] != s.row and not s.is_recorded:
            return True
        following = {after for me, step in s.steps for after in named[me](s, me, step, without)} - seen
        seen |= following
        todo += following
    return False


@pytest.mark.parametrize(
    "actors", [(saver, saver, bulk_writer), (saver, saver, outsider), (saver, seller, seller)]
)
def test_no_interleaving_leaves_a_stale_value(actors):
    assert not finds_a_stale_value(*actors)


@pytest.mark.parametrize(
    ("rule", "actors"),
    [
        ("untouched slot", (saver, saver)),
        ("untouched slot", (saver, outsider)),
        ("untouched slot", (saver, seller)),
        ("old stamp", (saver, bulk_writer)),
        ("time limit", (seller,)),
    ],
)
def test_each_rule_is_needed(rule, actors):
    assert finds_a_stale_value(*actors, without=rule)
