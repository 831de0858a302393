# Django's admin classes are generic only to the type checker; they can't be subscripted at run time.
# mypy: disable-error-code="type-arg"
"""The actions in the admin's lists of guarded models."""

import logging
from collections.abc import Callable
from functools import partial

from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest

from cacheguard.core.clock import monotonic
from cacheguard.operations.actions import ACTIONS, act
from cacheguard.operations.dashboard.admin_site import add_action_permission
from cacheguard.operations.targets import OPERATE, Refused
from cacheguard.orm import maintenance
from cacheguard.schema.tables import registry

logger = logging.getLogger("cacheguard")

# Half of the time after which gunicorn kills a worker, by default.
MAX_WARMING_SECONDS = 15


def act_for(request: HttpRequest, action: str, rows: QuerySet[Model], typed_keys: int = 0) -> None:
    """Act after the request's own transaction, if it has one, since a snapshot may not fill the cache."""
    act_now = partial(_act_and_tell, request, action, rows, typed_keys)
    transaction.on_commit(act_now, using=maintenance.database_of(rows))


def _act_and_tell(request: HttpRequest, action: str, rows: QuerySet[Model], typed_keys: int) -> None:
    deadline, warmed = monotonic() + MAX_WARMING_SECONDS, 0

    def stop_in_time(count: int) -> None:
        nonlocal warmed
        warmed += count
        if monotonic() > deadline:
            command = f"manage.py cacheguard warm {rows.model._meta.label}"
            raise Refused(f"Warming ran out of time after {warmed:,} rows. To warm them all, run: {command}")

    try:
        outcome = act(action, rows, typed_keys, stop_in_time)
    except Refused as refused:
        messages.error(request, str(refused))
    else:
        logger.info("%s Asked by the user %r.", outcome.message, request.user.pk)
        is_complete = outcome.rows is None or outcome.rows >= max(typed_keys, 1)
        messages.add_message(request, messages.SUCCESS if is_complete else messages.WARNING, outcome.message)


def _admin_action(action: str) -> Callable[..., None]:
    description = f"Cache: {action} selected %(verbose_name_plural)s"

    @admin.action(description=description, permissions=["cacheguard"])
    def run(model_admin: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Model]) -> None:
        act_for(request, action, rows)

    return run


def _may_operate(model: type[Model], request: HttpRequest) -> bool:
    return model in registry().guarded and request.user.has_perm(OPERATE)


def add_actions(site: admin.AdminSite) -> None:
    add_action_permission("cacheguard", _may_operate)
    for action in ACTIONS:
        site.add_action(_admin_action(action), f"cacheguard_{action}")
