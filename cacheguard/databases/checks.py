"""The system check that asks the database. `manage.py check --database default` runs it."""

import sys
from collections.abc import Sequence

from django.core.checks import CheckMessage, Tags, Warning, register  # noqa: A004
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from cacheguard.databases import process


@register(Tags.database)
def check_tables(databases: Sequence[str] | None = None, **_: object) -> list[CheckMessage]:
    if not databases or sys.argv[1:2] == ["migrate"]:  # which checks first, and then installs what is missing
        return []
    try:
        here = process.current()
        if here.runtime is None or here.under_tests:
            return []
        return [
            Warning(f"{label} is not cached in the database {alias!r}.", hint=advice, id="cacheguard.W002")
            for alias in databases
            for label, advice in here.database(connections[alias]).problems(connections[alias]).items()
        ]
    except ImproperlyConfigured:  # another check reports it
        return []
