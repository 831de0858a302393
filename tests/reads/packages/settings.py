"""A project that uses other packages' models. The test chooses its database, and whether it is guarded."""

import json
import os

DATABASES = {"default": json.loads(os.environ["PACKAGES_DATABASE"])}
INSTALLED_APPS = [
    "modeltranslation",
    "djmoney",
    "taggit",
    "django.contrib.contenttypes",
    "tests.reads.packages",
]
if os.environ["PACKAGES_GUARDED"]:
    INSTALLED_APPS.append("cacheguard")
    CACHES = {
        "default": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": os.environ["TEST_REDIS_URL"]}
    }
    CACHEGUARD = {"MODELS": {"*": {"queries": True}}, "TIMEOUT": 5}

DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
LANGUAGE_CODE = "en"
LANGUAGES = [("en", "English"), ("de", "German")]
SECRET_KEY = "only for tests"
