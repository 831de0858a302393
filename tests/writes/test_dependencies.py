"""A change that alters an answer always locks a generation that the read depends on.

The table is a dict, a read is a function of it, and a transaction is a few statements on it.
"""

import random

import pytest

from cacheguard import dependencies
from cacheguard.databases.base.differences import Watched
from cacheguard.dependencies import Change, ReadSet, Scope, SlotNames, TableRead
from cacheguard.schema.tables import registry
from cacheguard.writes import write_set

pytestmark = pytest.mark.once

NAMES = SlotNames("shop")
KEYS = range(1, 7)
COLUMNS = {"name": ["a", "b"], "keeper_id": [None, 1, 2, 3], "walker_id": [None, 1, 2]}


@pytest.fixture(params=["usual limits", "tiny limits"])
def table(request, monkeypatch):
    if request.param == "tiny limits":
        monkeypatch.setattr(dependencies, "SCOPE_BUCKETS", 2)
        monkeypatch.setattr(dependencies, "MAX_SCOPE_VALUES", 2)
        monkeypatch.setattr(write_set, "MAX_ROWS", 4)
    return registry().tables["writes_pet"]


def some(rng, choices, most):
    return rng.sample(list(choices), rng.randint(0, most))


def new_row(rng, pk):
    return {"id": pk} | {column: rng.choice(values) for column, values in COLUMNS.items()}


def new_read(rng, table):
    column = rng.choice([None, "id", "keeper_id", "walker_id"])
    scope = column and Scope(column, frozenset(map(str, some(rng, range(1, 5), 3))))
    return TableRead(table, frozenset(some(rng, COLUMNS, 2)), scope, membership=rng.random() < 0.7)


def answer(read, rows, referred_to):
    """Without `membership`, a read sees only rows that a foreign key keeps in being."""
    return {
        pk: [row[column] for column in sorted(read.columns)]
        for pk, row in rows.items()
        if (read.membership or pk in referred_to)
        and (read.scope is None or str(row[read.scope.column]) in read.scope.values)
    }


def write(rng, table, rows, keys):
    """Apply one statement to `rows`, and return its change, with as much unknown as a database may leave."""
    verb = rng.choice(["insert", "update", "upsert", "delete"])
    written = some(rng, COLUMNS, 3) if verb in ("update", "upsert") else []
    watched = Watched(table, written, {"id", *written, *rng.choice([COLUMNS, some(rng, COLUMNS, 3)])})

    def read(chosen):
        return [[rows[pk][column] for column in watched.columns] for pk in chosen]

    present, absent = [pk for pk in keys if pk in rows], [pk for pk in keys if pk not in rows]
    before = read(present)
    if verb == "delete":
        for pk in present:
            del rows[pk]
        return watched.deleted(before)
    for pk in present:
        rows[pk] = rows[pk] | {column: rng.choice(COLUMNS[column]) for column in written}
    if verb == "update":
        return watched.updated(rng.choice([before, before, before[1:], None]), read(present))
    rows.update({pk: new_row(rng, pk) for pk in absent})
    return watched.inserted(read(keys if verb == "upsert" else absent))


def outcomes(table):
    """Yield, for many reads and transactions, whether the answer was altered and whether it was dropped."""
    rng = random.Random(13)
    for _ in range(2000):
        before = {pk: new_row(rng, pk) for pk in some(rng, KEYS, 6)}
        after, written = dict(before), write_set.WriteSet()
        same = some(rng, KEYS, 2)  # so that a row is often deleted and then inserted again
        for _ in range(rng.randint(1, 3)):
            change = write(rng, table, after, rng.choice([same, same, same, some(rng, KEYS, 3)]))
            written.add(NAMES, Change(table) if rng.random() < 0.02 else change)
        locked = set(written)
        assert set().union(*map(NAMES.locked_by, written.changes())) == locked
        for pk in KEYS:
            if before.get(pk) != after.get(pk):
                assert locked & {f"{NAMES.row_prefix(table)}{pk}", NAMES.generation(table)}
        for read in (new_read(rng, table) for _ in range(12)):
            kept = before.keys() & after.keys()
            is_altered = answer(read, before, kept) != answer(read, after, kept)
            yield is_altered, not locked.isdisjoint(NAMES.read_by(ReadSet((read,))))


def test_a_change_that_alters_an_answer_locks_a_generation_that_the_read_depends_on(table):
    assert set(outcomes(table)) == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("fault", ["no old scopes", "no changed columns"])
def test_the_property_fails_when_a_write_leaves_something_out(fault, monkeypatch):
    change = Watched._change

    def faulty(watched, rows, columns, membership, versions, unknown=()):
        if fault == "no old scopes":
            return change(watched, rows, columns, membership, rows, unknown)
        return change(watched, rows, (), membership, versions, unknown)

    monkeypatch.setattr(Watched, "_change", faulty)
    assert (True, False) in outcomes(registry().tables["writes_pet"])


def test_the_generations_of_a_table_are_bounded_however_many_scopes_are_written(monkeypatch):
    monkeypatch.setattr(dependencies, "SCOPE_BUCKETS", 8)
    table = registry().tables["app_book"]
    changes = (Change(table, [str(n)], ["stock"], False, {"shelf_id": [str(n)]}) for n in range(500))
    generations = {slot for change in changes for slot in NAMES.locked_by(change) if ":row:" not in slot}
    assert len(generations) == 1 + 8 + 8
