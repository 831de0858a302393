"""The project of tests/writes, with more models. SITE_SETTINGS is Python that changes it further."""

import os

from tests.writes.project.settings import *  # noqa: F403

INSTALLED_APPS += ["tests.schema.site"]  # noqa: F405
exec(os.environ.get("SITE_SETTINGS", ""))
