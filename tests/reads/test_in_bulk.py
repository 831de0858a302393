"""The short cut of `in_bulk` gives what Django's own method does."""

from uuid import uuid4

import pytest
from django.db.models import QuerySet

from cacheguard import GuardedQuerySet
from tests.app.models import Item, Restaurant, Ticket
from tests.reads.oracle import outcome
from tests.reads.zoo.models import Car, Day, Dog, Note, Pet, TrackedNote, Word


class ByCode(QuerySet):
    def in_bulk(self, id_list=None, **options):
        return super().in_bulk([code - 1000 for code in id_list], **options)


class Before(ByCode, GuardedQuerySet):
    pass


class After(GuardedQuerySet, ByCode):
    pass


@pytest.mark.once
@pytest.mark.parametrize("kind", [Before, After])
@pytest.mark.parametrize("serve", [True, False])
def test_a_querysets_own_in_bulk_runs_exactly_once(configure, kind, serve):
    configure(SERVE=serve)
    item = Item.objects.create()
    assert kind(Item).in_bulk([item.pk + 1000]) == {item.pk: item}


def test_every_kind_of_key_and_model_matches_django():
    Word.objects.create(text="abc")
    Day.objects.create(date="2020-01-02")
    Dog.objects.create()
    ticket = Ticket.objects.create().pk
    asked = [
        (Word, ["abc", "ABC", "none"]),
        (Word, ["ABC"]),
        (Day, ["2020-01-02", "2020-01-03"]),
        (Day, ["never"]),
        (Ticket, (str(ticket), uuid4())),
        (Ticket, [ticket.int]),
        (Pet, [Dog.objects.create().pk]),
    ]
    for model in (Item, Restaurant, Car, Note, TrackedNote):
        first, second = model.objects.create().pk, model.objects.create().pk
        odd = ([second, str(first), 0], {first, 2**70}, range(first, first + 3), [first, None], [first, "x"])
        asked += [(model, keys) for keys in odd]
    for model, keys in asked:
        expected = outcome(lambda: model.objects.uncached().in_bulk(keys))
        for _ in range(3):
            assert outcome(lambda: model.objects.in_bulk(keys)) == expected, (model, keys)
