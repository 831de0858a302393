"""The project of the small benchmarks. The environment names the contender and the servers."""

import json
import os

from bench.contenders import settings_for

_given = json.loads(os.environ["BENCH_GIVEN"])

DATABASES = {"default": _given["database"]}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["bench"]
SECRET_KEY = "benchmark"
TIME_ZONE = "UTC"

globals().update(settings_for(_given["contender"], _given["redis"]))
