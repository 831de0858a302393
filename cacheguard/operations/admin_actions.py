# Django's admin classes are generic only to the type checker; they can't be subscripted at run time.
# mypy: disable-error-code="type-arg"
"""The actions in the admin's lists of guarded models."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.db import router, transaction
from django.db.models import QuerySet
from django.http import HttpRequest

from cacheguard.operations.actions import ACTIONS, act, outcome
from cacheguard.operations.targets import OPERATE, Refused
from cacheguard.orm.internals.queryset import guard
from cacheguard.orm.schema.tables import registry

logger = logging.getLogger("cacheguard")

# More would outlast a request.
MAX_WARMED = 10_000


def act_for(request: HttpRequest, action: str, rows: QuerySet[Any]) -> None:
    """After the request's own transaction, if it has one, since a snapshot may not fill the cache."""
    alias = getattr(rows, "_db", None) or router.db_for_write(rows.model)
    transaction.on_commit(partial(_act_and_tell, request, action, rows), using=alias)


def _act_and_tell(request: HttpRequest, action: str, rows: QuerySet[Any]) -> None:
    try:
        if action == "warm" and guard(rows.all()).uncached()[MAX_WARMED:].exists():
            label = rows.model._meta.label
            raise Refused(f"That is over {MAX_WARMED:,} rows. Run: manage.py cacheguard warm {label}")
        done = outcome(action, rows, act(action, rows))
    except Refused as refused:
        messages.error(request, str(refused))
    else:
        logger.info("%s Asked by the user %r.", done, request.user.pk)
        messages.success(request, done)


def _admin_action(action: str) -> Callable[..., None]:
    description = f"Cache: {action} selected %(verbose_name_plural)s"

    @admin.action(description=description, permissions=["cacheguard"])
    def run(model_admin: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        act_for(request, action, rows)

    return run


def _may_operate(model_admin: admin.ModelAdmin, request: HttpRequest) -> bool:
    return model_admin.model in registry().guarded and request.user.has_perm(OPERATE)


def add_actions(site: admin.AdminSite) -> None:
    # The admin asks each ModelAdmin's has_<name>_permission() whether to offer a site-wide action.
    admin.ModelAdmin.has_cacheguard_permission = _may_operate  # type: ignore[attr-defined]
    for action in ACTIONS:
        site.add_action(_admin_action(action), f"cacheguard_{action}")
