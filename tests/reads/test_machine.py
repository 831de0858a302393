"""Random writes, transactions and reads. Every read must be what plain Django gives at that point.

For a longer run: MACHINE_RUNS=500 MACHINE_SEED=2 pytest tests/reads/test_machine.py -s
"""

import os
from collections import Counter, deque
from contextlib import suppress

import pytest
from django.core.exceptions import ObjectDoesNotExist
from django.db import DatabaseError, transaction
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from cacheguard import explain
from tests.app.models import Book, Item, Place, Restaurant, Shelf, Tag
from tests.reads import choices
from tests.reads.conftest import empty_tables
from tests.reads.oracle import outcome, truth
from tests.reads.zoo.models import Account, Profile

RUNS = int(os.environ.get("MACHINE_RUNS", "15"))
SEED = int(os.environ.get("MACHINE_SEED", "1"))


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


class Machine(RuleBasedStateMachine):
    def __init__(self, tiers):
        super().__init__()
        self.tiers = tiers
        self.blocks = []
        # A stale answer shows only when a warm read is repeated, so the latest follow every change.
        self.recent = deque(maxlen=6)
        empty_tables()
        populate()

    def compare(self, read, times):
        expected = truth(read)
        for _ in range(times):
            with explain() as reads:
                seen = outcome(read)
            assert seen == expected, (read, reads)
            self.tiers.update(each.tier for each in reads)

    def compare_recent(self):
        for read in self.recent:
            self.compare(read, times=2)

    def attempt(self, write):
        with suppress(DatabaseError, ObjectDoesNotExist):
            if self.blocks:
                with transaction.atomic():
                    write()
            else:
                write()

    @rule(
        action=st.sampled_from(["read"] * 6 + ["write"] * 6 + ["begin", "commit", "commit", "roll_back"]),
        data=st.data(),
    )
    def step(self, action, data):
        """One rule, because Hypothesis would leave some of several rules out of a whole run."""
        getattr(self, action)(data)

    def read(self, data):
        self.recent.append(data.draw(choices.lookups() | choices.querysets()))
        self.compare(self.recent[-1], times=4)

    def write(self, data):
        models = [read.model for read in self.recent]
        model = data.draw(st.sampled_from(models) | choices.MODELS if models else choices.MODELS)
        self.attempt(data.draw(choices.writes(model)))
        self.compare_recent()

    def begin(self, data):
        self.blocks.append(transaction.atomic())
        self.blocks[-1].__enter__()

    def commit(self, data):
        if self.blocks:
            with suppress(DatabaseError):
                self.blocks.pop().__exit__(None, None, None)
            self.compare_recent()

    def roll_back(self, data):
        if self.blocks:
            transaction.set_rollback(True)
            self.commit(data)

    def teardown(self):
        self.recent.clear()
        while self.blocks:
            self.roll_back(None)


@pytest.mark.timeout(120 + RUNS * 2)
def test_every_read_is_what_the_database_says():
    tiers = Counter()
    run_state_machine_as_test(
        seed(SEED)(lambda: Machine(tiers)),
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
