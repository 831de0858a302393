"""The app whose tables the state machine's nested queries read. Only that test installs it."""

from django.contrib.contenttypes.fields import GenericRelation
from django.db import models

from cacheguard import GuardedManager
from tests.reads.zoo.models import Label


class Base(models.Model):
    id = models.IntegerField(primary_key=True)
    size = models.IntegerField(null=True)
    name = models.CharField(max_length=9, default="a")

    objects = GuardedManager(queries=True)

    class Meta:
        abstract = True
        app_label = "nested"


class Shop(Base):
    pass


class Topic(Base):
    class Meta(Base.Meta):
        ordering = ["name", "id"]


class Product(Base):
    shop = models.ForeignKey(Shop, models.SET_NULL, null=True, related_name="products")
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="variants")
    ends = models.DateTimeField(null=True)
    data = models.JSONField(default=dict)
    topics = models.ManyToManyField(Topic, related_name="products")
    sellers = models.ManyToManyField(Shop, through="Offer", related_name="goods")
    labels = GenericRelation(Label)


class Gadget(Product):
    volts = models.IntegerField(null=True)

    class Meta:
        app_label = "nested"


class Offer(Base):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="offers")
    product = models.ForeignKey(Product, models.CASCADE, related_name="offers")
    ends = models.DateTimeField(null=True)


MODELS = [Shop, Topic, Product, Gadget, Offer]
Link = Product.topics.through
