import uuid

from django.db import models

from cacheguard import GuardedManager


class Shelf(models.Model):
    name = models.CharField(max_length=50)

    objects = GuardedManager(queries=True)


class Tag(models.Model):
    name = models.CharField(max_length=50, primary_key=True)

    objects = GuardedManager(queries=True)


class Item(models.Model):
    """Has the default policy."""

    name = models.CharField(max_length=50, default="item")
    slug = models.CharField(max_length=50, unique=True, null=True)
    stock = models.IntegerField(default=0)
    active = models.BooleanField(default=True)
    notes = models.TextField(default="")
    shelf = models.ForeignKey(Shelf, models.SET_NULL, null=True, related_name="items")

    objects = GuardedManager()


class Book(models.Model):
    """Has its queries cached."""

    title = models.CharField(max_length=50, default="book")
    slug = models.CharField(max_length=50, unique=True, null=True)
    stock = models.IntegerField(default=0)
    rank = models.IntegerField(null=True)
    active = models.BooleanField(default=True)
    extra = models.JSONField(default=dict)
    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True, related_name="books")
    tags = models.ManyToManyField(Tag, related_name="books")

    objects = GuardedManager(queries=True)


class Sale(models.Model):
    """Not guarded."""

    item = models.ForeignKey(Item, models.CASCADE, related_name="sales")
    quantity = models.IntegerField(default=1)


class Place(models.Model):
    name = models.CharField(max_length=50)

    objects = GuardedManager(queries=True)


class Restaurant(Place):
    stars = models.IntegerField(default=0)


class Ticket(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    seat = models.IntegerField(default=0)

    objects = GuardedManager()


class Stocking(models.Model):
    pk = models.CompositePrimaryKey("store", "sku")
    store = models.IntegerField()
    sku = models.IntegerField()
    count = models.IntegerField(default=0)

    objects = GuardedManager()
