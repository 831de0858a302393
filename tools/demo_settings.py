"""The shop on the demo's own database and Redis. See settings_local.py.example for other servers."""

from importlib.util import find_spec

from shop.settings import *  # noqa: F403
from shop.settings import CACHES, DATABASES
from tools import demo_state

SECRET_KEY = demo_state.secret_key()
DATABASES["default"]["NAME"] = demo_state.path("shop.sqlite3")
CACHES["default"]["LOCATION"] = demo_state.redis_url()

if find_spec("settings_local"):
    from settings_local import *  # noqa: F403
