"""Filters on the current time are hits, and change their answer just when the database's does."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.db.models import Case, Count, Q, When
from django.utils import timezone

from tests.reads.oracle import assert_cached, assert_hit, assert_right
from tests.reads.zoo.models import Specimen

ENDS = datetime(2030, 1, 1, 12, 0, 0, 500, UTC)
TICK, HOUR = timedelta(microseconds=1), timedelta(hours=1)


@pytest.fixture(autouse=True)
def offers(serving):
    Specimen.objects.bulk_create(
        [Specimen(pk=1, datetime=ENDS), Specimen(pk=2, datetime=ENDS + HOUR), Specimen(pk=3)]
    )


def at(moment):
    return mock.patch.object(timezone, "now", return_value=moment)


def keys(**conditions):
    return list(Specimen.objects.filter(**conditions).order_by("pk").values_list("pk"))


READS = [
    lambda: keys(datetime__gt=timezone.now()),
    lambda: keys(datetime__gte=timezone.now()),
    lambda: keys(datetime__lt=timezone.now()),
    lambda: keys(datetime__range=(timezone.now(), timezone.now() + 2 * HOUR)),
    lambda: list(Specimen.objects.exclude(Q(datetime__lte=timezone.now()) | Q(datetime=None)).order_by("pk")),
    lambda: Specimen.objects.aggregate(live=Count(Case(When(datetime__gt=timezone.now(), then=1)))),
    lambda: Specimen.objects.get(pk=1, datetime__gt=timezone.now()),
]


def test_the_answer_is_a_hit_until_the_very_instant_and_then_changes():
    for read in READS:
        with at(ENDS - HOUR / 2):
            assert_cached(read)
        for moment in (ENDS - HOUR / 3, ENDS - TICK):
            with at(moment):
                assert_hit(read)
        for moment in (ENDS, ENDS + TICK, ENDS - TICK, ENDS + HOUR, ENDS + 30 * HOUR):
            with at(moment):
                assert_right(read)


def test_a_write_moves_the_instant():
    with at(ENDS - HOUR):
        for read in READS:
            assert_cached(read)
    Specimen.objects.filter(pk=1).update(datetime=ENDS - HOUR / 2)
    for moment in (ENDS - HOUR, ENDS - HOUR / 3):
        with at(moment):
            for read in READS:
                assert_right(read)


def test_offsets_from_now_and_fixed_moments_have_results_of_their_own():
    reads = [
        lambda: keys(datetime__gt=timezone.now() - HOUR),
        lambda: keys(datetime__gt=timezone.now() - 2 * HOUR),
        lambda: keys(datetime__gt=datetime(2030, 1, 1, tzinfo=UTC)),
    ]
    with at(ENDS + 1.5 * HOUR):
        for read in reads:
            assert_cached(read)
    with at(ENDS + 1.6 * HOUR):
        for read in reads:
            assert_hit(read)


def test_the_real_clock_gives_hits():
    assert_cached(READS[0])
