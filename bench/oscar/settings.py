"""A stock Oscar shop. The environment names the cache under test and the servers."""

import json
import os
from pathlib import Path

import oscar
from oscar.defaults import *  # noqa: F403

from bench import contenders

_given = json.loads(os.environ["BENCH_GIVEN"])

SECRET_KEY, ALLOWED_HOSTS, SITE_ID, USE_TZ = "benchmark", ["testserver"], 1, True
ROOT_URLCONF, STATIC_URL, MEDIA_URL, MEDIA_ROOT = "bench.oscar.urls", "/static/", "/media/", _given["media"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
INSTALLED_APPS = [*oscar.INSTALLED_APPS, "sorl.thumbnail"]
DATABASES = {"default": _given["database"] | {"CONN_MAX_AGE": None, "ATOMIC_REQUESTS": True}}
CACHES = {"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": _given["redis"]}}
HAYSTACK_CONNECTIONS = {"default": {"ENGINE": "bench.oscar.search.Engine"}}
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "oscar.apps.basket.middleware.BasketMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.template.context_processors.i18n",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "oscar.apps.search.context_processors.search_form",
                "oscar.apps.checkout.context_processors.checkout",
                "oscar.apps.communication.notifications.context_processors.notifications",
                "oscar.core.context_processors.metadata",
            ],
        },
    }
]

SYSTEM = _given["system"]
if SYSTEM == contenders.CACHALOT:
    INSTALLED_APPS.append("cachalot")
if SYSTEM in (contenders.CACHEOPS, contenders.CACHED_VIEW_AS):
    INSTALLED_APPS.append("cacheops")
    CACHEOPS_REDIS = _given["redis"]
    # It can't pickle basket lines, which lead to the request.
    CACHEOPS = {"basket.*": None, "*.*": {"ops": "all", "timeout": 3600}}
if SYSTEM in contenders.GUARDED:
    INSTALLED_APPS.append("cacheguard")
    CACHES["default"]["BACKEND"] = "cacheguard.backend.GuardedCache"
    CACHEGUARD = {"MODELS": {"*": {"queries": True}}} | _given["options"]
if SYSTEM in (contenders.PAGES, contenders.FRAGMENTS):
    MIDDLEWARE.insert(0, "cacheguard.middleware.PageCacheMiddleware")
if SYSTEM == contenders.FRAGMENTS:
    TEMPLATES[0]["DIRS"] = [Path(__file__).with_name("fragments")]
    # Every card reads its thumbnail's address from the cache.
    CACHES["default"]["OPTIONS"] = {"LOCAL": True}
