from tests.settings import CACHES, DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY, TIME_ZONE

__all__ = ["CACHES", "DATABASES", "DEFAULT_AUTO_FIELD", "SECRET_KEY", "TIME_ZONE"]

ALLOWED_HOSTS = ["127.0.0.1"]
CACHEGUARD = {"TIMEOUT": 10}  # so that a loaded machine is not taken for an outage
INSTALLED_APPS = ["cacheguard", "django.contrib.contenttypes", "tests.app"]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}
ROOT_URLCONF = "tests.hosts.site.web"
