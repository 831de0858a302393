"""The shop as it would be deployed, on the benchmark's servers."""

import json
import os

from shop.settings import *  # noqa: F403

_given = json.loads(os.environ["BENCH_SHOP"])

DEBUG = False
DATABASES = {"default": _given["database"] | {"CONN_MAX_AGE": None}}
CACHES = {"default": {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": _given["redis"]}}
CACHEGUARD = {"SERVE": _given["serve"]}
