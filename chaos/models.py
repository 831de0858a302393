"""`mark` is the number of the write that last changed a row, so no two versions of a row look alike."""

from typing import ClassVar, Self

from django.db import models

from cacheguard import GuardedManager


class Shelf(models.Model):
    id = models.BigIntegerField(primary_key=True)
    open = models.BooleanField(default=True)
    mark = models.BigIntegerField(default=0)

    objects: ClassVar[GuardedManager[Self]] = GuardedManager()

    def __str__(self) -> str:
        return f"Shelf {self.pk}"


class Item(models.Model):
    id = models.BigIntegerField(primary_key=True)
    slug = models.SlugField(unique=True)
    shelf = models.ForeignKey(Shelf, models.CASCADE)
    price = models.IntegerField(default=0)
    stock = models.IntegerField(default=0)
    active = models.BooleanField(default=True)
    mark = models.BigIntegerField(default=0)

    shelf_id: int

    objects: ClassVar[GuardedManager[Self]] = GuardedManager()

    def __str__(self) -> str:
        return self.slug


class Delivery(models.Model):
    """It is not guarded. A trigger marks the item that was delivered."""

    item_number = models.IntegerField()
    mark = models.BigIntegerField()

    def __str__(self) -> str:
        return f"Delivery {self.pk}"


class Counter(models.Model):
    """Its tables are guarded, but nobody reads them, and they have nothing to do with any other."""

    page = models.IntegerField(db_index=True)
    hits = models.IntegerField(default=0)

    objects: ClassVar[GuardedManager[Self]] = GuardedManager()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"Page {self.page}"


class Click(Counter):
    pass


class Visit(Counter):
    pass


class Download(Counter):
    """Only another service writes it."""
