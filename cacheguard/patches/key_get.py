"""Answers `get()` of one key, as in `get(pk=7)` or when a foreign key is followed, without making its query.

This is the only shortcut that imitates a queryset's methods. So it runs only on Djangos whose source of those
is known, and on querysets that neither override them nor have had any other call.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

from django.db.models import Model, Q, QuerySet
from django.db.models.query import ModelIterable

from cacheguard.core.errors import Bypass
from cacheguard.patches.compilers import answer_for, bypass_for, hints_of
from cacheguard.patches.querysets import blanks
from cacheguard.reads import fallbacks
from cacheguard.reads.admission import bypassing
from cacheguard.reads.by_key import RowLookup
from cacheguard.reads.instances import mark
from cacheguard.reads.routing import admitted
from cacheguard.reads.rows import CachedModel, Index
from cacheguard.recipes.contents import prepares_plainly
from cacheguard.recipes.state import state_of
from cacheguard.schema.policies import has_stock_lookups
from cacheguard.schema.stock import is_djangos
from cacheguard.shortcuts import KEY_GET

SKIPPED = (
    *("__init__", "__len__", "_chain", "_clone", "_fetch_all", "_filter_or_exclude"),
    *("_filter_or_exclude_inplace", "filter", "order_by", "query"),
)
# What `source_digest()` gives on each Django that has been read.
KNOWN_SOURCES = {
    "ace79227",  # 5.2 to 5.2.7
    "1582c468",  # 5.2.8 to 6.0.11
    "b6864162",  # 6.1
    "a68dba93",  # 6.1.1
    "33fc5599",  # 6.1.2 to 6.1.4
}

_skipped_of = attrgetter(*SKIPPED)
# The attributes of a queryset that may be anything.
_OWN = ("model", "_db", "_hints", "_query")


class _Stock:
    """Django's code with our own patches in place, and a queryset that has had no call."""

    def __init__(self) -> None:
        self.methods = _skipped_of(QuerySet), ModelIterable.__iter__
        self.from_db = inspect.unwrap(vars(Model)["from_db"])
        blank = object.__new__(QuerySet)
        inspect.unwrap(QuerySet.__init__)(blank)
        options = {name: value for name, value in vars(blank).items() if name not in _OWN}
        self.options_of, self.options, self.size = (
            attrgetter(*options),
            tuple(options.values()),
            len(vars(blank)),
        )
        # Since Django 6.1, `from_db` is told how to fetch what an instance lacks.
        self.fetch_mode = {"fetch_mode": options["_fetch_mode"]} if "_fetch_mode" in options else {}

    def is_like(self, queryset: Any) -> bool:
        """Return whether nothing of a project's or a package's would take part in the queryset's `get()`."""
        return (
            self.options_of(queryset) == self.options
            and len(queryset.__dict__) == self.size
            and (_skipped_of(type(queryset)), ModelIterable.__iter__) == self.methods
            and getattr(queryset.model.from_db, "__func__", None) is self.from_db
        )


_stock = cache(_Stock)


def source_digest() -> str:
    methods = [ModelIterable.__iter__, *(getattr(QuerySet, name) for name in ("get", *SKIPPED))]
    source = "".join(inspect.getsource(getattr(each, "fget", each)) for each in methods)
    return hashlib.sha256(source.encode()).hexdigest()[:8]


def prepare() -> None:
    try:
        if source_digest() not in KNOWN_SOURCES:
            KEY_GET.faults.append("this Django's QuerySet.get() is none that has been tested")
        else:
            _stock()
    except (OSError, TypeError):
        KEY_GET.faults.append("the source of QuerySet.get() can't be read")


def get(method: Callable[..., Model], queryset: Any, /, *args: object, **kwargs: object) -> Model:
    model = queryset.model
    blank = blanks.get(model)
    if (
        blank is None
        or state_of(queryset._query) is not blank.state
        or len(lookups := _lookups_in(args, kwargs) if args else kwargs) != 1
        or bypassing.get()
        or not KEY_GET.is_on()
        or not _stock().is_like(queryset)
    ):
        return method(queryset, *args, **kwargs)
    ((name, value),) = lookups.items()
    try:
        found = _find(queryset, name, value)
    except fallbacks.StandIns as stand_ins:
        found = stand_ins.instances
    except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
        found, method = None, partial(bypass_for, bypass.reason, method)
    if found is None:
        return method(queryset, *args, **kwargs)
    if not found:
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")
    return found[0]


def _lookups_in(args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
    """Return the lookup in a lone `Q` that has just one, as a foreign key's descriptor passes it."""
    condition = args[0]
    if len(args) > 1 or kwargs or type(condition) is not Q or condition.negated or len(condition) != 1:
        return {}
    (child,) = condition.children
    return dict([child]) if type(child) is tuple and len(child) == 2 and type(child[0]) is str else {}


def _find(queryset: Any, name: str, value: object) -> Sequence[Model] | None:
    """Return the key's instance, if it has one. Return None for a lookup that names no key."""
    model, alias = queryset.model, queryset.db
    try:
        cached, admission = admitted(model, alias, hints_of(queryset))
    except fallbacks.DATABASE_DOWN as error:
        fallbacks.without_database(model, error, value if name in ("pk", model._meta.pk.name) else None)
    index = index_named(cached, name)
    if index is None or (key := index.key_for(value)) is None:
        return None
    served = answer_for(alias, RowLookup(index, [key]), admission)
    if not served.rows:
        return ()
    selection = served.selection
    instance = model.from_db(
        alias, selection.attnames, selection.converted(served.rows, alias)[0], **_stock().fetch_mode
    )
    mark(instance, served.rows[0], served)
    return (instance,)


@lru_cache(maxsize=20_000)
def index_named(cached: CachedModel, name: str) -> Index | None:
    """Return the key of this name, if only Django's own code would compare a value with it."""
    index = cached.named_indexes.get(name)
    fields = index.key.fields if index else ()
    is_plain = all(
        has_stock_lookups(each) and prepares_plainly(each) and is_djangos(each, "get_lookup")
        for each in fields
    )
    return index if is_plain else None
