# mypy: disable-error-code="type-arg"
"""The dashboard's pages in the admin."""

from urllib.parse import urlencode

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.views.decorators.http import require_POST, require_safe

from cacheguard.core.errors import RedisAway
from cacheguard.models import Dashboard
from cacheguard.operations.actions import ACTIONS
from cacheguard.operations.advice import advise
from cacheguard.operations.dashboard.admin_actions import act_for, add_actions
from cacheguard.operations.dashboard.overview import WINDOWS, overview
from cacheguard.operations.targets import OPERATE, VIEW, Refused, find_model, guarded_models, runtime, select


def install(site: admin.AdminSite) -> None:
    """Give an admin site the dashboard and the actions. Django's default site gets them by itself."""
    site.register(Dashboard, DashboardAdmin)
    add_actions(site)


def _minutes(request: HttpRequest) -> int:
    return next((each for each in WINDOWS if str(each) == request.GET.get("minutes")), max(WINDOWS))


class DashboardAdmin(admin.ModelAdmin):
    def get_urls(self) -> list[URLPattern]:
        admit = self.admin_site.admin_view
        return [
            path("", admit(require_safe(self.page)), name="cacheguard_dashboard_changelist"),
            path("live/", admit(require_safe(self.live)), name="cacheguard_dashboard_live"),
            path("advice/", admit(require_safe(self.advice)), name="cacheguard_dashboard_advice"),
            path("act/", admit(require_POST(self.act)), name="cacheguard_dashboard_act"),
        ]

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": request.user.has_perm(VIEW)}

    def _admit_viewer(self, request: HttpRequest) -> None:
        if not request.user.has_perm(VIEW):
            raise PermissionDenied
        request.current_app = self.admin_site.name

    def _figures(self, request: HttpRequest) -> dict[str, object]:
        self._admit_viewer(request)
        minutes = _minutes(request)
        shown = {"minutes": minutes, "may_operate": request.user.has_perm(OPERATE)}
        return overview(request, self.admin_site, minutes) | shown

    def page(self, request: HttpRequest) -> HttpResponse:
        context = self._figures(request) | self.admin_site.each_context(request)
        context |= {"title": "Cache dashboard", "windows": WINDOWS, "labels": guarded_models()}
        context |= {"actions": ACTIONS, "chosen": request.GET.get("chosen")}
        return TemplateResponse(request, "cacheguard/dashboard.html", context)

    def advice(self, request: HttpRequest) -> HttpResponse:
        self._admit_viewer(request)
        context = self.admin_site.each_context(request) | {"title": "Cache advice"}
        try:
            context["advice"] = advise(runtime())
        except Refused as refused:
            context["problem"] = str(refused)
        except RedisAway:
            context["problem"] = "Redis is away, and the measurements are kept there."
        return TemplateResponse(request, "cacheguard/advice.html", context)

    def live(self, request: HttpRequest) -> HttpResponse:
        return TemplateResponse(request, "cacheguard/live.html", self._figures(request))

    def act(self, request: HttpRequest) -> HttpResponse:
        if not request.user.has_perm(OPERATE):
            raise PermissionDenied
        # A row's buttons name it in their URL. The form at the foot of the page posts its fields.
        target = request.GET if "model" in request.GET else request.POST
        try:
            if (action := request.POST.get("action", "")) not in ACTIONS:
                raise Refused(f"There is no action {action!r}.")
            model, pks = find_model(target.get("model", "")), target.getlist("pk")
            act_for(request, action, select(model, pks, target.get("database")), len(set(pks)))
        except Refused as refused:
            messages.error(request, str(refused))
        page = reverse("admin:cacheguard_dashboard_changelist", current_app=self.admin_site.name)
        return redirect(
            f"{page}?{urlencode({'minutes': _minutes(request), 'chosen': target.get('model', '')})}"
        )
