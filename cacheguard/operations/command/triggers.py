"""`manage.py cacheguard triggers`. It needs no Redis, so a DBA can run it with settings of their own."""

import argparse
import math
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from cacheguard.databases.installation import Installation, Outcome, is_migrated
from cacheguard.databases.migrating import by_cause, some_of
from cacheguard.operations.targets import Refused

HELP = "Install or mend the triggers, and see that writes work. Exits 1 if anything is left."


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, and up to a day")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="change nothing, and say what is wrong")
    mode.add_argument("--sql", action="store_true", help="change nothing, and print the SQL")
    parser.add_argument("--all", action="store_true", help="make every trigger again, as this role")
    parser.add_argument(
        "--prune", action="store_true", help="take the triggers off tables that aren't guarded"
    )
    parser.add_argument("--role", default="", help="give this role, the site's, the rights that it lacks")
    parser.add_argument(
        "--lock-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="for each try of a table (default: 1; 5 on SQLite)",
    )


def run(options: dict[str, Any]) -> tuple[dict[str, object], str, str]:
    """Return the outcome as data and as text, and what is left to do."""
    alias = options["database"] or DEFAULT_DB_ALIAS
    if alias not in connections:
        raise Refused(f"{alias!r} is not in DATABASES.")
    connection = connections[alias]
    installation = Installation(
        connection,
        prune=options["prune"],
        everything=options["all"],
        role=options["role"],
        lock_timeout=options["lock_timeout"],
    )
    if not installation.triggers.vendor.supported:
        raise Refused(f"The backend {connection.settings_dict['ENGINE']} is not supported.")
    left = ""
    if not is_migrated(connection):
        left = f"cacheguard's tables are missing or out of date in {alias!r}. Run `manage.py migrate`."
        if not options["prune"]:
            return {"changed": [], "left": {}}, "", left
        installation.tables = ()
    if options["sql"]:
        script = installation.script()
        return {"sql": script}, script or "-- The triggers are up to date.", left
    outcome = Outcome([], installation.check()) if options["check"] else installation.mend()
    lines = [f"Brought up to date: {some_of(outcome.changed)}."] * bool(outcome.changed)
    if installation.kept:
        tables = some_of({each.table.strip('"`') for each in installation.kept})
        lines.append(f"Not guarded by these settings: {tables}. --prune removes their triggers.")
    if outcome.errors:
        left = f"{by_cause(outcome.errors)}. Mending needs {installation.triggers.rights}."
    text = "\n".join(lines or ["The triggers are up to date."] * (not left))
    return {"changed": outcome.changed, "left": outcome.errors}, text, left
