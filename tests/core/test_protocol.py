"""Every interleaving of two small models: the process lease, and rows that are stored without a fill token.

Each rule is taken out in turn, which must break the model.
"""

from collections import namedtuple

import pytest

pytestmark = pytest.mark.once


def holds(start, moves, is_broken):
    seen, todo = {start}, [start]
    while todo:
        state = todo.pop()
        if is_broken(state):
            return False
        new = set(moves(state)) - seen
        seen |= new
        todo += new
    return True


def stepper(state, me):
    def to(*step, **changes):
        return state._replace(writers=(*state.writers[:me], step, *state.writers[me + 1 :]), **changes)

    return to


# Values are versions of one row, or None. `logged` says that the log has named it since the reader looked.
Prefill = namedtuple("Prefill", "db value locks logged may_evict writers reader")


def prefill_writer(s, me, without):
    to = stepper(s, me)
    match s.writers[me]:
        case ("lock",):
            yield to("commit", value=None, locks=s.locks | {me}, logged=True)
        case ("commit",):
            yield to("unlock", db=s.db + 1)
        case ("unlock",):  # the audit replays a write from outside like this, with no lock
            yield to(
                "done", value=None, locks=s.locks - {me}, logged=s.logged or without != "logging unlocks"
            )


def prefill_moves(s, without):
    for me in range(len(s.writers)):
        yield from prefill_writer(s, me, without)
    match s.reader:
        case ("position",):
            yield s._replace(reader=("select",), logged=False)
        case ("select",):
            yield s._replace(reader=("store", s.db))
        case ("store", row):
            is_refused = (s.logged and without != "the log") or (s.locks and without != "the lock")
            yield s._replace(reader=("position",), value=s.value if is_refused else row)
    if s.may_evict:
        yield s._replace(value=None, locks=frozenset())


def prefills_hold(without=None):
    def check(writers, may_evict, is_exact):
        def is_broken(s):
            is_owed = is_exact or all(step == ("done",) for step in s.writers)
            return is_owed and s.value not in (None, s.db)

        start = Prefill(0, None, frozenset(), False, may_evict, writers, ("position",))
        return holds(start, lambda s: prefill_moves(s, without), is_broken)

    ours, outside = (("lock",),) * 2, (("commit",),)
    return check(ours, False, True) and check(ours + outside, True, False)


@pytest.mark.parametrize("without", [None, "the log", "logging unlocks", "the lock"])
def test_a_prefilled_row_is_never_stored_over_a_write(without):
    assert prefills_hold(without) == (without is None)


# One slot and one holder. `lease` is the holder's own view of the lease `granted`; it ends there first.
# `overtaken` says that the holder has revoked the slot since its reader asked.
Lease = namedtuple(
    "Lease", "db value token locks listed unread granted lease copy overtaken writers reader renewer"
)


def lease_writer(s, me, without):
    to = stepper(s, me)
    match s.writers[me]:
        case ("lock",):
            listed = s.listed and without != "holders staying listed"
            yield to("post", s.listed, value=None, token=False, locks=s.locks | {me}, listed=listed)
        case ("post", listed):  # a step of its own, as on a Cluster
            must_wait = listed and s.granted and without != "the wait"
            yield to("wait" if must_wait else "commit", unread=without != "the log")
        case ("wait",):  # the holder hears the message, and acknowledges it; `lease_moves` has the deadline
            yield to("commit", copy=None, overtaken=True)
        case ("commit",):
            yield to("unlock", db=s.db + 1)
        case ("unlock",):
            yield to("done", value=None, token=False, locks=s.locks - {me}, listed=False)
    if s.writers[me] not in (("lock",), ("done",)):  # it dies, and its lock runs out
        yield to("done", locks=s.locks - {me})


def lease_reader(s, without):
    match s.reader:
        case ("idle",):
            yield s._replace(reader=("ask",), overtaken=False)
        case ("ask",) if s.value is not None:
            yield s._replace(reader=("keep", s.value), listed=True)
        case ("ask",) if not s.locks:
            yield s._replace(reader=("select",), token=True)
        case ("select",):
            yield s._replace(reader=("store", s.db))
        case ("store", row) if s.token:
            yield s._replace(reader=("keep", row), value=row, token=False, listed=True)
        case ("keep", row) if not s.overtaken or without == "noticing an overtaken reply":
            yield s._replace(reader=("idle",), copy=row)
        case _:
            yield s._replace(reader=("idle",))


def lease_moves(s, without):
    for me in range(len(s.writers)):
        yield from lease_writer(s, me, without)
    yield from lease_reader(s, without)
    match s.renewer:
        case ("idle",) if not s.granted:
            yield s._replace(renewer=("drop", s.unread, True), granted=True, unread=False)
        case ("drop", unread, is_in_time):
            dropped = {"copy": None, "overtaken": True} if unread else {}
            yield s._replace(renewer=("extend", is_in_time), **dropped)
            yield s._replace(renewer=("idle",), unread=s.unread or unread)  # the reply is lost
            if without == "dropping before extending":
                yield s._replace(lease=is_in_time)
        case ("extend", is_in_time):
            yield s._replace(renewer=("idle",), lease=is_in_time)
    if s.granted:  # the lease ends, and with it every wait
        writers = tuple(("commit",) if step == ("wait",) else step for step in s.writers)
        renewer = s.renewer if s.renewer == ("idle",) else (*s.renewer[:-1], False)
        yield s._replace(granted=False, lease=False, writers=writers, renewer=renewer)


RULES = [
    "the wait",
    "the log",
    "holders staying listed",
    "noticing an overtaken reply",
    "dropping before extending",
]


@pytest.mark.parametrize("without", [None, *RULES])
def test_a_copy_under_a_live_lease_is_never_stale(without):
    def is_broken(s):
        return s.value not in (None, s.db) or (s.lease and s.copy not in (None, s.db))

    idle, writers = ("idle",), (("lock",),) * 2
    start = Lease(0, None, False, frozenset(), False, False, False, False, None, False, writers, idle, idle)
    assert holds(start, lambda s: lease_moves(s, without), is_broken) == (without is None)
