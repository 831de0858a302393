from django.db import models

from cacheguard import GuardedManager
from tests.app.models import Item


class Owner(models.Model):
    """Not guarded."""


def first_owner():
    return 1


class Pet(models.Model):
    name = models.CharField(max_length=50, default="pet")
    keeper = models.ForeignKey(Owner, models.CASCADE, null=True, related_name="kept")
    walker = models.ForeignKey(Owner, models.SET_NULL, null=True, related_name="walked")
    feeder = models.ForeignKey(Owner, models.SET_DEFAULT, null=True, default=None, related_name="+")
    vet = models.ForeignKey(Owner, models.SET(first_owner), null=True, related_name="+")

    objects = GuardedManager()


class Kennel(models.Model):
    """Not guarded."""


class Dog(models.Model):
    """Before Django 6.1, a cascade in the database is declared as DO_NOTHING, and added in SQL."""

    home = models.ForeignKey(
        Kennel, getattr(models, "DB_CASCADE", models.DO_NOTHING), null=True, related_name="+"
    )
    visits = models.ForeignKey(
        Kennel, getattr(models, "DB_SET_NULL", models.DO_NOTHING), null=True, related_name="+"
    )

    objects = GuardedManager()


class PlainItem(Item):
    objects = models.Manager()

    class Meta:
        proxy = True


class Lot(models.Model):
    price = models.DecimalField(max_digits=6, decimal_places=2)
    weight = models.FloatField()
    packed = models.DateField()
    sold = models.DateTimeField(null=True)

    objects = GuardedManager()
