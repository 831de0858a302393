"""Decides which rows' keys a user of the dashboard is shown, and which of them link to the admin."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from django.contrib.admin import AdminSite
from django.contrib.auth import get_permission_codename
from django.db import Error, router
from django.db.models import ForeignKey, IntegerField
from django.http import HttpRequest
from django.urls import NoReverseMatch

from cacheguard.operations.dashboard.admin_site import change_url
from cacheguard.operations.targets import Refused, guarded_models, parse_pk
from cacheguard.orm.queryset import uncached
from cacheguard.profiling.unobserved import unobserved
from cacheguard.schema.types import ModelClass


class RowName(NamedTuple):
    database: str
    model: str
    pk: str


@unobserved()
def visible_rows(request: HttpRequest, site: AdminSite, rows: Collection[RowName]) -> dict[RowName, str]:
    """Return the rows whose keys this user may see, each with its admin page's URL or an empty string.

    A key that is not a number may be a secret, such as an API token. It is shown only to a user who may view
    the model, and, where the admin has the model, only for the rows that the admin would show that user.
    """
    visible: dict[RowName, str] = {}
    for label, model in guarded_models().items():
        if own := [row for row in rows if row.model == label]:
            if _has_numeric_key(model) or _may_view_all(request, site, model):
                visible |= dict.fromkeys(own, "")
            if site.is_registered(model):
                with suppress(Error):  # the model's database may be down while the admin's is up
                    visible |= _links(request, site, model, own)
    return visible


def _has_numeric_key(model: ModelClass) -> bool:
    for field in model._meta.pk_fields:
        target = field
        while isinstance(target, ForeignKey):
            target = target.target_field
        if not isinstance(target, IntegerField):
            return False
    return True


def _may_view_all(request: HttpRequest, site: AdminSite, model: ModelClass) -> bool:
    if site.is_registered(model):
        return bool(getattr(request.user, "is_superuser", False))
    meta = model._meta
    codenames = (get_permission_codename(action, meta) for action in ("view", "change"))
    return any(request.user.has_perm(f"{meta.app_label}.{codename}") for codename in codenames)


def _links(
    request: HttpRequest, site: AdminSite, model: ModelClass, rows: Collection[RowName]
) -> dict[RowName, str]:
    """Return the URLs of the rows that exist, and that this user may open."""
    pages = site.get_model_admin(model)
    if not pages.has_view_or_change_permission(request):
        return {}
    by_pk, links = {}, {}
    for row in rows:
        if row.database == router.db_for_write(model):
            with suppress(Refused):
                by_pk[parse_pk(model, row.pk)] = row
    for instance in uncached(pages.get_queryset(request).filter(pk__in=by_pk)):
        if instance.pk in by_pk and pages.has_view_or_change_permission(request, instance):
            links[by_pk[instance.pk]] = ""
            with suppress(NoReverseMatch):
                links[by_pk[instance.pk]] = change_url(site, instance)
    return links
