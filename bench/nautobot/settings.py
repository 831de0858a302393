"""Nautobot's own settings, which keep much in the default cache. The environment names the system."""

import json
import logging
import os

from nautobot.core import settings as stock
from nautobot.core.settings import *  # noqa: F403

from bench import contenders

_given = json.loads(os.environ["BENCH_GIVEN"])
logging.disable(logging.INFO)

SECRET_KEY, ALLOWED_HOSTS, INSTALLATION_METRICS_ENABLED = "benchmark " * 5, ["testserver"], False
DATABASES = {"default": _given["database"] | {"CONN_MAX_AGE": None}}
CACHES = {"default": stock.CACHES["default"] | {"LOCATION": _given["redis"]}}
CELERY_BROKER_URL = _given["redis"]

if _given["system"] in contenders.GUARDED:
    INSTALLED_APPS = [*stock.INSTALLED_APPS, "cacheguard"]
    CACHES["default"]["BACKEND"] = "cacheguard.backend.GuardedCache"
    CACHES["default"]["OPTIONS"]["LOCAL"] = True
    CACHEGUARD = {
        "MODELS": {"*": {"queries": True}},
        "DETERMINISTIC": [
            "nautobot.core.models.query_functions.CollateAsChar",
            "nautobot.core.models.query_functions.EmptyGroupByJSONBAgg",
        ],
    }
if _given["system"] == contenders.PAGES:
    MIDDLEWARE = ["cacheguard.middleware.PageCacheMiddleware", *stock.MIDDLEWARE]
