"""What the dashboard needs of the admin beyond its documented API."""

from collections.abc import Callable

from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.utils import quote
from django.db.models import Model
from django.http import HttpRequest
from django.urls import reverse


def add_action_permission(name: str, allows: Callable[[type[Model], HttpRequest], bool]) -> None:
    """The admin asks each ModelAdmin's has_<name>_permission() whether to offer a site-wide action."""
    setattr(ModelAdmin, f"has_{name}_permission", lambda self, request: allows(self.model, request))


def change_url(site: AdminSite, instance: Model) -> str:
    meta = instance._meta
    return reverse(f"{site.name}:{meta.app_label}_{meta.model_name}_change", args=[quote(instance.pk)])
