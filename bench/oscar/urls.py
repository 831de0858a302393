"""Oscar's URLs. The other caches of pages get its listings, for a minute, and apart for each visitor.

They don't get its product page, which counts its views and remembers them in a cookie.
"""

from collections.abc import Callable, Iterable
from typing import Any

from django.apps import apps
from django.conf import settings
from django.urls import URLPattern, URLResolver, include, path
from django.views.decorators.cache import cache_page
from django.views.decorators.vary import vary_on_cookie

from bench.contenders import CACHE_PAGE, CACHED_VIEW_AS

_LISTINGS = ("CatalogueView", "ProductCategoryView")
_SHOWN = ("catalogue.Product", "catalogue.Category", "catalogue.ProductImage", "partner.StockRecord")
_SECONDS = 60

View = Callable[..., Any]


def _with_django(view: View) -> View:
    return cache_page(_SECONDS)(vary_on_cookie(view))


def _with_cacheops(view: View) -> View:
    from cacheops import cached_view_as

    def visitor(request: Any, **_: object) -> object:
        return request.COOKIES.get("sessionid"), request.COOKIES.get("csrftoken")

    cached: View = cached_view_as(*map(apps.get_model, _SHOWN), timeout=_SECONDS, extra=visitor)(view)
    return cached


def _decorate_listings(
    patterns: Iterable[URLPattern | URLResolver], decorate: Callable[[View], View]
) -> None:
    for pattern in patterns:
        if isinstance(pattern, URLResolver):
            _decorate_listings(pattern.url_patterns, decorate)
        elif pattern.lookup_str.rpartition(".")[2] in _LISTINGS:
            pattern.callback = decorate(pattern.callback)


_oscar: Any = apps.get_app_config("oscar")

urlpatterns = [path("i18n/", include("django.conf.urls.i18n")), path("", include(_oscar.urls[0]))]

if _decorator := {CACHE_PAGE: _with_django, CACHED_VIEW_AS: _with_cacheops}.get(
    getattr(settings, "SYSTEM", "")
):
    _decorate_listings(urlpatterns, _decorator)
