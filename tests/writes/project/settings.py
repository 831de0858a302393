"""A user's project. tests/writes/test_projects.py and test_deploys.py run it in processes of its own."""

import json
import os

DATABASES = {"default": json.loads(os.environ["STORE_DATABASE"])}
if DATABASES["default"]["ENGINE"].endswith("mysql"):
    import pymysql

    pymysql.install_as_MySQLdb()

CACHES = {"default": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": os.environ["STORE_REDIS"]}}
# Generous, for a busy machine.
CACHEGUARD = {"TIMEOUT": 5, **json.loads(os.environ.get("STORE_OPTIONS", "{}"))}
INSTALLED_APPS = ["cacheguard", "tests.writes.project.store"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = "only for tests"
