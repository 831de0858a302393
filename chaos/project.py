"""The Django project that each process of a run is."""

from typing import Any

import django
import pymysql  # type: ignore[import-untyped]
from django.conf import settings


def configure(database: dict[str, Any], cache: dict[str, Any], **policy: object) -> None:
    """Other options than these have their defaults. Pages ignore the variable of `tiers`."""
    pymysql.install_as_MySQLdb()
    settings.configure(
        DATABASES={"default": database | {"CONN_MAX_AGE": None}},
        CACHES={"default": {"BACKEND": "cacheguard.backend.GuardedCache", **cache}},
        CACHEGUARD={
            "QUERIES": True,
            "COMPUTED_IGNORE": ["chaos.tiers"],
            **{name.upper(): value for name, value in policy.items()},
        },
        SECRET_KEY="chaos",
        INSTALLED_APPS=["cacheguard", "chaos"],
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    )
    django.setup()
