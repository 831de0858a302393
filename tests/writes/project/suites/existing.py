"""A suite that was written before the manager was swapped."""

from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

from tests.writes.project.store.models import Lamp


class Checks:
    def test_every_read_is_a_query(self):
        Lamp.objects.create(pk=1, name="desk")
        with self.assertNumQueries(3):
            assert {Lamp.objects.get(pk=1).name for _ in range(3)} == {"desk"}

    def test_every_write_is_djangos_own(self):
        with self.assertNumQueries(3) as captured:
            Lamp(pk=1, name="desk").save(force_insert=True)
            Lamp.objects.filter(name="desk").update(name="floor")
            Lamp(pk=1, name="wall").save()
        assert "RETURNING" not in captured[1]["sql"]

    def test_no_row_is_left_over(self):
        assert Lamp.objects.in_bulk([1]) == {}
        with transaction.atomic():
            Lamp.objects.create(pk=1)
        assert connection.is_usable()


class InTransaction(Checks, TestCase):
    pass


class Committing(Checks, TransactionTestCase):
    pass
