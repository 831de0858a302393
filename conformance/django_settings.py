"""The settings that one module of Django's own tests expects."""

from pathlib import Path

from conformance.records import current_job

_CONTRIB = "contenttypes auth sites sessions messages admin.apps.SimpleAdminConfig staticfiles"

INSTALLED_APPS = [*(f"django.contrib.{app}" for app in _CONTRIB.split()), current_job().path]
DATABASES = dict.fromkeys(["default", "other"])
MIGRATION_MODULES = dict.fromkeys(["auth", "contenttypes", "sessions"])
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [Path.cwd() / "templates"],
        "APP_DIRS": True,
    }
]
LANGUAGE_CODE = "en"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF = "urls"
SECRET_KEY = "only for tests"
SITE_ID = 1
STATIC_URL = "static/"
USE_TZ = False
