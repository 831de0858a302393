"""Tests that assert real hits. All use lamp 1, so anything left over would show."""

from django.db import transaction
from django.test import TestCase, TransactionTestCase

from cacheguard import explain
from cacheguard.testing import serving
from tests.writes.project.store.models import Lamp


def hit():
    Lamp.objects.get(pk=1)
    with explain() as reads:
        name = Lamp.objects.get(pk=1).name
    assert reads[0].tier != "database", reads
    return name


def create_and_rename(name):
    assert Lamp.objects.in_bulk([1]) == {}
    Lamp.objects.create(pk=1, name=name)
    assert hit() == name
    Lamp.objects.filter(name=name).update(name="renamed")
    assert hit() == "renamed"
    with transaction.atomic():
        Lamp.objects.update(name="undone")
        assert Lamp.objects.get(pk=1).name == "undone"
        transaction.set_rollback(True)
    assert hit() == "renamed"


class Checks:
    def test_context_manager(self):
        with serving():
            create_and_rename("block")
            with self.assertNumQueries(0):
                Lamp.objects.get(pk=1)
        with self.assertNumQueries(1):
            Lamp.objects.get(pk=1)

    @serving()
    def test_decorator(self):
        create_and_rename("method")

    @serving()
    async def test_async(self):
        await Lamp.objects.acreate(pk=1, name="async")
        await Lamp.objects.aget(pk=1)
        with explain() as reads:
            assert (await Lamp.objects.aget(pk=1)).name == "async"
        assert reads[0].tier != "database"


class InTransaction(Checks, TestCase):
    @serving()
    def test_savepoint_by_hand(self):
        Lamp.objects.create(pk=1, name="kept")
        savepoint = transaction.savepoint()
        Lamp.objects.update(name="undone")
        assert hit() == "undone"
        transaction.savepoint_rollback(savepoint)
        assert hit() == "kept"


class Committing(Checks, TransactionTestCase):
    pass


@serving()
class Decorated(TestCase):
    @classmethod
    def setUpTestData(cls):
        Lamp.objects.create(pk=1, name="shared")

    def test_one(self):
        assert hit() == "shared"
        Lamp(pk=1, name="changed").save()
        assert hit() == "changed"

    test_two = test_one


class ForTheWholeClass(TestCase):
    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(serving())
        super().setUpClass()

    def test_one(self):
        create_and_rename("class")

    test_two = test_one
