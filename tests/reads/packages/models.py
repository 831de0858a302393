from django.conf import settings
from django.db import models
from djmoney.models.fields import MoneyField
from polymorphic.models import PolymorphicModel
from safedelete.models import SOFT_DELETE_CASCADE, SafeDeleteModel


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


if settings.DATABASES["default"]["ENGINE"] == "psqlextra.backend":
    from psqlextra.models import PostgresModel

    class Tally(PostgresModel):
        name = models.CharField(max_length=50, unique=True)
        count = models.IntegerField(default=0)
