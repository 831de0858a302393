from django.conf import settings
from django.db import models
from djmoney.models.fields import MoneyField
from polymorphic.models import PolymorphicModel
from queryable_properties.managers import QueryablePropertiesManager
from queryable_properties.properties import AnnotationProperty
from safedelete.models import SOFT_DELETE_CASCADE, SafeDeleteModel
from taggit.managers import TaggableManager
from tree_queries.models import TreeNode


class Thread(SafeDeleteModel):
    _safedelete_policy = SOFT_DELETE_CASCADE


class Post(SafeDeleteModel):
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="posts")


class PageQuerySet(models.QuerySet):
    def titled(self, title):
        return self.filter(title=title)


class PageManager(models.Manager.from_queryset(PageQuerySet)):
    use_in_migrations = True


class Page(models.Model):
    title = models.CharField(max_length=50)
    parent = models.ForeignKey("self", models.CASCADE, null=True)

    objects = PageManager()


class Fare(models.Model):
    price = MoneyField(max_digits=8, decimal_places=2, default_currency="EUR")


class Animal(PolymorphicModel):
    name = models.CharField(max_length=50)


class Cat(Animal):
    lives = models.IntegerField(default=9)


class Node(TreeNode):
    rank = models.IntegerField(default=0)

    class Meta:
        ordering = ["rank"]


class Grant(models.Model):
    node = models.ForeignKey(Node, models.CASCADE)
    user = models.CharField(max_length=50)


class Release(models.Model):
    major = models.IntegerField()
    next_major = AnnotationProperty(models.F("major") + 1)

    objects = QueryablePropertiesManager()


class Photo(models.Model):
    tags = TaggableManager()


if settings.DATABASES["default"]["ENGINE"] == "psqlextra.backend":
    from psqlextra.models import PostgresModel

    class Tally(PostgresModel):
        name = models.CharField(max_length=50, unique=True)
        count = models.IntegerField(default=0)
