"""Short names for Django's types."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

ModelClass: TypeAlias = type[models.Model]
# What a queryset tells the database routers.
Hints: TypeAlias = Mapping[str, models.Model]
Connection: TypeAlias = BaseDatabaseWrapper

if TYPE_CHECKING:
    Field: TypeAlias = models.Field[Any, Any]
    ForeignKey: TypeAlias = models.ForeignKey[Any, Any]
else:
    Field, ForeignKey = models.Field, models.ForeignKey
