"""The system check of where `PageCacheMiddleware` stands."""

from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register  # noqa: A004

PAGES = "cacheguard.middleware.PageCacheMiddleware"
# These tell a view nothing, so they may come first. They then run for every request, also for a hit.
_MAY_COME_FIRST = (
    "cacheguard.middleware.",
    "corsheaders.middleware.CorsMiddleware",
    "debug_toolbar.middleware.DebugToolbarMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.middleware.common.",
    "django.middleware.gzip.GZipMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django_prometheus.middleware.PrometheusBeforeMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
)
# What these make of a page differs each time: gzip adds random bytes, and an ETag covers the CSRF token.
_MUST_COME_FIRST = (
    "django.middleware.gzip.GZipMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
)


@register(Tags.caches)
def check_middleware(**_: object) -> list[CheckMessage]:
    listed = list(settings.MIDDLEWARE or ())
    if PAGES not in listed:
        return []
    before, after = listed[: listed.index(PAGES)], listed[listed.index(PAGES) :]
    found: list[CheckMessage] = []
    if early := [name for name in before if not name.startswith(_MAY_COME_FIRST)]:
        found.append(
            Error(
                f"PageCacheMiddleware comes after {', '.join(early)}, and can't see what that reads.",
                hint="Move it to the top of MIDDLEWARE. If what comes before it passes nothing on to views "
                "or templates, as a logger doesn't, add 'cacheguard.E030' to SILENCED_SYSTEM_CHECKS.",
                id="cacheguard.E030",
            )
        )
    late = (
        Warning(
            f"{name} comes after PageCacheMiddleware, so few pages will be reused.",
            hint="Move it before PageCacheMiddleware.",
            id="cacheguard.W030",
        )
        for name in _MUST_COME_FIRST
        if name in after
    )
    return [*found, *late]
