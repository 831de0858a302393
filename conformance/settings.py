"""A suite's own settings, on our databases, and with every model served unless this is the plain run."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.conf import global_settings

from conformance.records import current_job
from conformance.suites import SUITES

_job = current_job()
_own = vars(import_module(SUITES[_job.suite].settings))
_settings: dict[str, Any] = {name: value for name, value in _own.items() if name.isupper()}
_settings["DATABASES"] = {alias: _job.databases[alias] for alias in _own["DATABASES"]}

if _job.databases["default"]["ENGINE"].endswith("mysql") and not find_spec("MySQLdb"):
    import_module("pymysql").install_as_MySQLdb()

if _job.redis_url:
    _settings["INSTALLED_APPS"] = [*_own["INSTALLED_APPS"], "cacheguard"]
    _settings["CACHES"] = {
        **_own.get("CACHES", global_settings.CACHES),
        "guarded": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": _job.redis_url},
    }
    # A busy machine must not pass for a Redis that is away.
    _settings["CACHEGUARD"] = {"CACHE": "guarded", "MODELS": {"*": {"queries": True}}, "TIMEOUT": 5}

globals().update(_settings)
