"""Random writes, transactions and reads. Every read must be what plain Django gives at that point.

For a longer run: MACHINE_RUNS=500 MACHINE_SEED=2 pytest tests/reads/test_machine.py -s
"""

import os
from collections import Counter, deque
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import ObjectDoesNotExist
from django.db import DatabaseError, connection, transaction
from django.test import modify_settings
from django.utils import timezone
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from cacheguard import explain
from cacheguard.dependencies import ReadSet, SlotNames
from cacheguard.reads import instants
from tests.app.models import Book, Item, Place, Restaurant, Shelf, Tag
from tests.helpers import runtime
from tests.reads import choices, nested
from tests.reads.choices_nested import START, Reads, Writes
from tests.reads.conftest import tables_of
from tests.reads.oracle import outcome, plain_django, sql
from tests.reads.zoo.models import Account, Label, Profile

RUNS = int(os.environ.get("MACHINE_RUNS", "8"))
SEED = int(os.environ.get("MACHINE_SEED", "1"))
# Not every run catches every one of `FAULTS`. Any start will do, but this one finds them soonest.
FIRST_RUN = 2


@transaction.atomic
def populate():
    some = range(1, 5)
    Shelf.objects.bulk_create(Shelf(pk=pk, name="abc"[pk % 3]) for pk in some)
    Tag.objects.bulk_create(map(Tag, "abc"))
    for model in (Book, Item):
        model.objects.bulk_create(
            model(pk=pk, slug="abc"[pk - 1] if pk < 4 else None, stock=pk, shelf_id=pk % 3 or None)
            for pk in some
        )
    for pk in (1, 2, 3):
        Book(pk=pk).tags.add(*"abc"[:pk])
        (Restaurant if pk < 3 else Place).objects.create(pk=pk, name="abc"[pk - 1])
        Account.objects.create(pk=pk, email="abc"[pk - 1], number=pk + 1, team=pk)
    Profile.objects.bulk_create(Profile(pk=pk, account_id=pk, mentor_id=5 - pk) for pk in (1, 2))


class WrongAnswer(AssertionError):
    pass


class Machine:
    def __init__(self, tiers, memory):
        super().__init__()
        self.tiers = tiers
        self.blocks = []
        # A stale answer shows only when a warm read is repeated, so the latest follow every change.
        self.recent = deque(maxlen=memory)

    def compare(self, reads, times):
        with plain_django():
            truths = list(map(outcome, reads))
        for read, expected in list(zip(reads, truths, strict=True)) * times:
            with explain() as explained:
                seen = outcome(read)
            if seen != expected:
                raise WrongAnswer(f"{read}\ngave {seen}\nand not {expected}\n{explained}")
            self.tiers.update(each.tier for each in explained)

    def read(self, read):
        self.recent.append(read)
        local = runtime().local
        earlier = set(local.entries)
        self.compare([read], times=2)
        for key in set(local.entries) - earlier:  # so that Redis answers next, as it would another process
            local.drop(key)
        self.compare([read], times=2)

    def write(self, write):
        with suppress(DatabaseError, ObjectDoesNotExist), self.savepoint():
            write()
        self.compare(self.recent, times=2)

    def savepoint(self):
        return transaction.atomic() if self.blocks else nullcontext()

    def begin(self):
        self.blocks.append(transaction.atomic())
        self.blocks[-1].__enter__()

    def commit(self):
        if self.blocks:
            with suppress(DatabaseError):
                self.blocks.pop().__exit__(None, None, None)
            self.compare(self.recent, times=2)

    def roll_back(self):
        if self.blocks:
            transaction.set_rollback(True)
            self.commit()

    def teardown(self):
        self.recent.clear()
        while self.blocks:
            self.roll_back()


class FlatMachine(Machine, RuleBasedStateMachine):
    """Lookups and plain querysets, over every kind of key and policy."""

    def __init__(self, tiers):
        super().__init__(tiers, memory=6)
        empty(*choices.COLUMNS, Book.tags.through)
        populate()

    @rule(
        action=st.sampled_from(["read"] * 6 + ["write"] * 6 + ["begin", "commit", "commit", "roll_back"]),
        data=st.data(),
    )
    def step(self, action, data):
        """One rule, because Hypothesis would leave some of several rules out of a whole run."""
        if action == "read":
            self.read(data.draw(choices.lookups() | choices.querysets()))
        elif action == "write":
            models = [read.model for read in self.recent]
            model = data.draw(st.sampled_from(models) | choices.MODELS if models else choices.MODELS)
            self.write(data.draw(choices.writes(model)))
        else:
            getattr(self, action)()


class NestedMachine(Machine):
    """Nested queries, and a clock. A seed always gives the same steps, which Hypothesis doesn't promise."""

    def __init__(self, tiers, seed):
        super().__init__(tiers, memory=12)
        self.reads, self.writes = Reads(f"reads {seed}"), Writes(f"writes {seed}")
        self.now = START
        self.steps = []

    def run(self):
        actions = [self.add_read] * 8 + [self.add_write] * 24 + [self.tick] * 4
        actions += [self.begin, self.commit, self.commit, self.commit, self.roll_back, runtime().local.clear]
        empty(*tables_of("nested"), Label)
        self.writes.populate()
        try:
            with mock.patch.object(timezone, "now", self.clock):
                for action in [self.add_read] * 16 + self.writes.rng.choices(actions, k=40):
                    self.steps.append(action.__name__)
                    action()
        except WrongAnswer as error:
            error.add_note("\n".join(["The last steps:", *self.steps[-8:]]))
            raise
        finally:
            self.teardown()

    def clock(self):
        return self.now

    def finds_something(self, read):
        """Return None if the database refuses it, as each does a few. Its message quotes the statement."""
        try:
            with plain_django(), self.savepoint():
                found = read()
        except DatabaseError:
            self.tiers["refused"] += 1
            return None
        except Exception:
            return False
        return any(found.values()) if isinstance(found, dict) else bool(found)

    def add_read(self):
        """Most empty answers and errors stay so whatever is written. They are compared, and not kept."""
        if is_found := self.finds_something(read := self.reads.read()):
            self.read(read)
        elif is_found is not None:
            self.compare([read], times=3)

    def vary(self, first):
        """Give the calls a recipe, and then make them with other values."""
        for read in [first, first, *(self.reads.with_other_values(first) for _ in range(4))]:
            with timezone.override(self.reads.pick(["UTC", "Asia/Kolkata"])):
                if self.finds_something(read) is not None:
                    self.compare([read], times=2)

    def add_write(self):
        self.steps[-1] = write = self.writes.write()
        self.write(write)

    def tick(self):
        """The columns' moments are 10 s apart, so the clock also stops right on them."""
        self.now += timedelta(seconds=self.writes.pick([5, 5, 10, 25]))
        self.compare(self.recent, times=2)


def empty(*models):
    """Not by `empty_tables`, which also deletes the triggers' records before the cache has heard of them."""
    with connection.constraint_checks_disabled(), transaction.atomic():
        for model in models:
            sql(f"DELETE FROM {model._meta.db_table}")


@pytest.fixture(scope="module", autouse=True)
def nested_app(zoo, django_db_blocker):
    with django_db_blocker.unblock(), modify_settings(INSTALLED_APPS={"append": nested.__name__}):
        with connection.schema_editor() as editor:
            for model in nested.MODELS:
                editor.create_model(model)
        yield
        ContentType.objects.filter(app_label="nested").delete()
        ContentType.objects.clear_cache()
        with connection.schema_editor() as editor:
            for model in reversed(nested.MODELS):
                editor.delete_model(model)


def run_nested(runs):
    tiers = Counter()
    for number in range(FIRST_RUN, FIRST_RUN + runs):
        NestedMachine(tiers, f"{SEED} {number}").run()
    return tiers


@pytest.mark.timeout(120 + RUNS * 2)
def test_every_read_is_what_the_database_says():
    tiers = Counter()
    run_state_machine_as_test(
        seed(SEED)(lambda: FlatMachine(tiers)),
        settings=settings(
            max_examples=RUNS,
            stateful_step_count=50,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(dict(tiers))
    assert min(tiers["memory"], tiers["redis"]) > tiers.total() / 50, tiers


@pytest.mark.timeout(120 + RUNS * 10)
def test_every_nested_read_is_what_the_database_says():
    tiers = run_nested(RUNS // 3 + 1)
    print(dict(tiers))
    assert min(tiers["memory"], tiers["redis"]) > tiers.total() / 50, tiers
    assert tiers["memory"] + tiers["redis"] > tiers.total() / 2, tiers


@pytest.mark.timeout(120 + RUNS * 2)
def test_no_read_gets_the_values_or_the_time_zone_of_an_earlier_one():
    machine = NestedMachine(tiers := Counter(), SEED)
    empty(*tables_of("nested"), Label)
    machine.writes.populate()
    with mock.patch.object(timezone, "now", machine.clock):
        for _ in range(RUNS * 5):
            machine.vary(machine.reads.read())
    print(dict(tiers))
    assert tiers["memory"] + tiers["redis"] > tiers.total() / 5, tiers


def reads_without(spoil):
    """Return a patch by which every result depends on `spoil` of the tables that it reads."""
    read_by = SlotNames.read_by
    return SlotNames, "read_by", lambda names, read_set: read_by(names, ReadSet(spoil(read_set.tables)))


def writes_without_one_scope():
    """A row that moves then locks only one of its old parent and its new one."""
    locked_by = SlotNames.locked_by

    def spoiled(names, change):
        scopes = {column: sorted(values)[:1] for column, values in change.scopes.items()}
        return locked_by(names, replace(change, scopes=scopes) if len(change.keys or ()) == 1 else change)

    return SlotNames, "locked_by", spoiled


FAULTS = {
    "a column": reads_without(
        lambda reads: [each._replace(columns=each.columns - {"size"}) for each in reads]
    ),
    "new rows": reads_without(lambda reads: [each._replace(membership=False) for each in reads]),
    "the innermost table": reads_without(lambda reads: reads[:-1] or reads),
    "a scope of a row that moves": writes_without_one_scope(),
    "the interval of an instant": (instants, "are_within", lambda moments, intervals: True),
}


@pytest.mark.once
@pytest.mark.parametrize("fault", FAULTS)
def test_a_dependency_that_is_dropped_on_purpose_is_caught(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(WrongAnswer):
        run_nested(40)
