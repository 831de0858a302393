from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from cacheguard.computed.pages import PageCacheMiddleware
from cacheguard.exceptions import is_refusal

__all__ = ["PageCacheMiddleware", "UnavailableMiddleware"]


class UnavailableMiddleware(MiddlewareMixin):
    """Answers 503 when a view's read was refused by its model's policy."""

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if not is_refusal(exception):
            return None
        return HttpResponse(
            "This page is briefly unavailable. Please try again.",
            content_type="text/plain",
            status=503,
            headers={"Retry-After": "1", "Cache-Control": "no-store"},
        )
