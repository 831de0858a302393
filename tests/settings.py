"""Settings for pytest and for the processes that it spawns. tests/plugin.py exports the addresses."""

import json
import os
from importlib.util import find_spec

DATABASES = json.loads(os.environ["TEST_DATABASES"])
for database in DATABASES.values():
    # One name, so that a child process, which no test runner sets up, opens the test database too.
    database["TEST"] = {"NAME": database["NAME"], "DEPENDENCIES": []}

if DATABASES["default"]["ENGINE"].endswith("mysql") and not find_spec("MySQLdb"):
    import pymysql

    pymysql.install_as_MySQLdb()

CACHES = {"default": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": os.environ["TEST_REDIS_URL"]}}

INSTALLED_APPS = [
    "cacheguard",
    "shop",
    "tests.app",
    "tests.writes",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

ALLOWED_HOSTS = ["testserver", "127.0.0.1", "localhost"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "only for tests"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
