import codecs
from contextvars import ContextVar
from dataclasses import dataclass

from django.db import models
from django.utils.translation import get_language

currency = ContextVar("currency", default="EUR")


@dataclass
class Basket:
    fruits: list


class BasketField(models.TextField):
    """A mutable object, scrambled in the database."""

    def from_db_value(self, value, expression, connection):
        return value and Basket(codecs.decode(value, "rot13").split())

    def get_prep_value(self, value):
        return value and codecs.encode(" ".join(value.fruits), "rot13")


class PriceField(models.TextField):
    """What it sends to the database depends on who asks."""

    def get_db_prep_value(self, value, connection, prepared=False):
        return value and f"{value} {currency.get()}"


class ShoutingField(models.TextField):
    def select_format(self, compiler, sql, params):
        return f"UPPER({sql})", params


class PointsField(models.Field):
    """psycopg gives objects for it that the codec doesn't know."""

    def db_type(self, connection):
        return "int4multirange"


class TranslatedField(models.JSONField):
    """`__current` is one of Django's own transforms, for the key of the active language."""

    def get_transform(self, name):
        return super().get_transform(get_language() if name == "current" else name)
