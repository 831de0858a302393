"""Makes instances as `Model.from_db` does, but faster where no code of the project would run."""

from collections.abc import Sequence
from inspect import getattr_static

from django.db.models import Model
from django.db.models.base import ModelBase, ModelState
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.signals import post_init, pre_init

from cacheguard.schema.types import ModelClass

_FROM_DB = Model.from_db.__func__  # type: ignore[attr-defined]
_INIT = Model.__init__
_new = object.__new__


class Maker:
    """Has as much of a model class as Django's own loop over rows needs."""

    def __init__(self, model: ModelClass, attnames: Sequence[str]) -> None:
        self._model = model
        self._meta = model._meta
        self._attnames = attnames
        self.is_plain = _is_plain(model, attnames)
        self.is_plain = self.can_stand_in() and self._agrees_with_django()

    def make(self, rows: Sequence[Sequence[object]], alias: str) -> list[Model] | None:
        """Return None for a model with a `from_db` of its own, which only Django knows how to call."""
        if self.can_stand_in():
            from_db = self.from_db
        elif getattr(from_db := self._model.from_db, "__func__", None) is not _FROM_DB:  # type: ignore[assignment]
            return None
        attnames = self._attnames
        if len(rows) == 1:
            return [from_db(alias, attnames, rows[0])]
        return [from_db(alias, attnames, row) for row in rows]

    def can_stand_in(self) -> bool:
        """Ask before each use, since receivers and patches can come at any time."""
        model = self._model
        return (
            self.is_plain
            and model.__init__ is _INIT
            and getattr(model.from_db, "__func__", None) is _FROM_DB
            and not (pre_init.receivers and pre_init.has_listeners(model))
            and not (post_init.receivers and post_init.has_listeners(model))
        )

    def from_db(
        self, alias: str, attnames: Sequence[str], row: Sequence[object], fetch_mode: object = None
    ) -> Model:
        """Only for the default `fetch_mode`, which an instance need not be told."""
        state = ModelState()
        state.adding = False
        state.db = alias
        instance = _new(self._model)
        held = instance.__dict__
        held["_state"] = state
        held.update(zip(attnames, row))  # noqa: B905
        return instance

    def _agrees_with_django(self) -> bool:
        """A later Django may give its instances more than this one does."""
        row = [None] * len(self._attnames)
        ours = self.from_db("alias", self._attnames, row)
        theirs = _FROM_DB(self._model, "alias", self._attnames, row)
        theirs_state = {name: value for name, value in vars(theirs._state).items() if value != {}}
        return list(vars(ours)) == list(vars(theirs)) and vars(ours._state) == theirs_state


def _is_plain(model: ModelClass, attnames: Sequence[str]) -> bool:
    hooks = {"__new__", "__init__", "__setattr__", "__del__"}
    if any(hooks & vars(base).keys() for base in model.__mro__ if base not in (Model, object)):
        return False
    if type(model).__call__ is not ModelBase.__call__ or hooks & vars(Model).keys() != {"__init__"}:
        return False
    if _INIT.__code__.co_qualname != "Model.__init__":  # wrapped before we were imported
        return False
    if list(attnames) != [field.attname for field in model._meta.concrete_fields]:
        return False
    # A foreign key's setter only drops the related object, and a new instance has none.
    kinds = {type(getattr_static(model, name, None)) for name in attnames} - {ForeignKeyDeferredAttribute}
    return not any(hasattr(kind, "__set__") for kind in kinds)
