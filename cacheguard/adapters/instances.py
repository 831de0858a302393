"""Makes instances as `Model.from_db` does, where no code but Django's would run.

`Model.__init__` takes longer than all the rest of a hit. `patches/quick_hits.py` checks its source.
"""

from collections.abc import Sequence
from inspect import getattr_static, unwrap
from typing import Any

from django.db.models import Model
from django.db.models.base import ModelBase, ModelState
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.query_utils import DeferredAttribute
from django.db.models.signals import post_init, pre_init

from cacheguard.schema.stock import foreign_methods, is_stock
from cacheguard.schema.types import ModelClass

_FROM_DB, _INIT = unwrap(vars(Model)["from_db"]), unwrap(Model.__init__)
_HOOKS = ("__new__", "__init__", "__setattr__", "__del__", "from_db")
# A foreign key's setter only drops the related object, and a new instance has none.
_PLAIN_ATTRIBUTES = (DeferredAttribute, ForeignKeyDeferredAttribute)


class Maker:
    """Has as much of a model class as Django's own loop over rows needs."""

    def __init__(self, model: ModelClass, attnames: Sequence[str]) -> None:
        self._model = model
        self._meta = model._meta
        self._attnames = attnames
        # The model's foreign methods when `_is_plain` was worked out. Any patch makes that another object.
        self._judged_by: object = None
        self._is_plain = False

    def can_stand_in(self) -> bool:
        """Ask before each use, since receivers and patches can come at any time."""
        model = self._model
        if (foreign := foreign_methods(model)) is not self._judged_by:
            kinds = {type(getattr_static(model, name, None)) for name in self._attnames}
            self._is_plain = (
                foreign.isdisjoint(_HOOKS)
                and type(model).__call__ is ModelBase.__call__
                and all(kind in _PLAIN_ATTRIBUTES and is_stock(kind) for kind in kinds)
                and is_stock(ModelState)
            )
            self._judged_by = foreign
        return (
            self._is_plain
            and model.__init__ is _INIT
            and getattr(model.from_db, "__func__", None) is _FROM_DB
            and not (pre_init.receivers and pre_init.has_listeners(model))
            and not (post_init.receivers and post_init.has_listeners(model))
        )

    def by_django(
        self, alias: str, attnames: Sequence[str], row: Sequence[object], fetch_mode: object
    ) -> Model:
        options: Any = {} if fetch_mode is None else {"fetch_mode": fetch_mode}  # since Django 6.1
        return self._model.from_db(alias, attnames, row, **options)

    def from_db(
        self, alias: str, attnames: Sequence[str], row: Sequence[object], fetch_mode: object = None
    ) -> Model:
        state = ModelState()
        state.adding = False
        state.db = alias
        if fetch_mode is not None:  # since Django 6.1
            vars(state)["fetch_mode"] = fetch_mode
        instance = object.__new__(self._model)
        held = instance.__dict__
        held["_state"] = state
        held.update(zip(attnames, row))  # noqa: B905
        return instance
