from django.db import models


class Category(models.Model):
    name = models.CharField(max_length=100)

    def __str__(self) -> str:
        return self.name


class Goods(models.Model):
    """Twelve columns, with the primary key."""

    category = models.ForeignKey(Category, models.PROTECT, related_name="+")
    name = models.CharField(max_length=100)
    slug = models.CharField(max_length=100, unique=True)
    description = models.TextField()
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.IntegerField()
    weight = models.FloatField()
    active = models.BooleanField()
    brand = models.CharField(max_length=50)
    created = models.DateTimeField()
    updated = models.DateTimeField()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name


class Product(Goods):
    class Meta:
        indexes = [models.Index(fields=["name", "id"], name="bench_listing")]


class Archived(Goods):
    """A large table, whose rows nobody has read yet."""


class Specified(Goods):
    specification = models.JSONField(db_default={"colour": "teal", "sizes": [38, 40, 42], "washable": True})


class Document(models.Model):
    title = models.CharField(max_length=100)
    body = models.TextField()

    def __str__(self) -> str:
        return self.title


class Event(models.Model):
    """A log that nobody reads."""

    text = models.TextField()
    created = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.text
