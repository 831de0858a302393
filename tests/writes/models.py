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


upload_hooks = []


def upload_path(instance, name):
    for hook in upload_hooks:
        hook(instance)
    return f"old/{name}"


class Upload(models.Model):
    paid = models.BooleanField(default=False)
    file = models.FileField(upload_to=upload_path, blank=True)

    objects = GuardedManager()


class Everything(models.Model):
    small = models.SmallIntegerField(default=-3)
    big = models.BigIntegerField(default=-(2**63))
    flag = models.BooleanField(null=True)
    text = models.TextField(default='a "b", (c) %s \\ \' é')
    day = models.DateField(null=True)
    moment = models.DateTimeField(null=True)
    time = models.TimeField(null=True)
    span = models.DurationField(null=True)
    price = models.DecimalField(max_digits=30, decimal_places=10, null=True)
    weight = models.FloatField(null=True)
    uid = models.UUIDField(null=True)
    given = models.IntegerField(db_default=7)
    double = models.GeneratedField(
        expression=models.F("small") * 2, output_field=models.IntegerField(), db_persist=True
    )

    objects = GuardedManager(queries=True)
