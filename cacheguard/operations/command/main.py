"""`manage.py cacheguard`."""

import argparse
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

from django.core.management.base import BaseCommand, CommandError, CommandParser, SystemCheckError
from django.db import Error
from msgspec import json
from tqdm import tqdm

from cacheguard import shortcuts
from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.exceptions import Unavailable
from cacheguard.operations import advice, fleet, server
from cacheguard.operations.actions import ACTIONS, act
from cacheguard.operations.blocks import busiest
from cacheguard.operations.command import advise, console, triggers
from cacheguard.operations.command.verification import Report, Verification
from cacheguard.operations.health import health, why_not_served
from cacheguard.operations.inspection import inspect
from cacheguard.operations.targets import Refused, find_model, guarded_models, runtime, select
from cacheguard.orm.maintenance import reaching
from cacheguard.profiling.unobserved import unobserved
from cacheguard.schema.tables import registry

# As with diff: 1 is a finding, and 2 is trouble.
FOUND, FAILED = 1, 2


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _accept_djangos_options(command: argparse.ArgumentParser) -> None:
    """Accept options such as --settings after the subcommand. By itself, argparse takes them only before."""
    add = partial(command.add_argument, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add("-v", "--verbosity", type=int)
    for name in ("--settings", "--pythonpath"):
        add(name)
    for name in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
        add(name, action="store_true")


class Command(BaseCommand):
    help = "Look at the cache, warm it, invalidate it, or compare it with the database."

    def add_arguments(self, parser: CommandParser) -> None:
        commands = parser.add_subparsers(dest="command", required=True)

        def add(name: str, description: str) -> argparse.ArgumentParser:
            command: argparse.ArgumentParser = commands.add_parser(
                name, help=description, description=description
            )
            command.add_argument("--json", action="store_true", help="print JSON, for scripts")
            if name not in ("status", "advise", "hot"):
                command.add_argument("--database", help="an alias (default: the one that is written to)")
            _accept_djangos_options(command)
            return command

        status = add("status", "Show the fleet's health, and its figures for the last hour.")
        status.add_argument(
            "--all",
            action="store_true",
            dest="everything",
            help="list every model, slow commands and large values",
        )
        status.add_argument(
            "--sample", type=positive, default=server.SAMPLE, help="keys to search for the largest values"
        )
        advising = add("advise", "Say which changes would save most, and how much.")
        advising.add_argument("--limit", type=positive, default=advice.LIMIT, help="how many changes to list")
        advising.add_argument(
            "--all", action="store_true", dest="everything", help="list all, and the costliest queries"
        )
        hot = add("hot", "List the most read rows of the last minute, and the pinned ones.")
        hot.add_argument("model", nargs="?", help="such as shop.Product (default: all)")
        hot.add_argument("--limit", type=positive, default=20, help="pinned rows are listed beyond it")
        for name, description in ACTIONS.items():
            action = add(name, description)
            action.add_argument("model", help="such as shop.Product")
            action.add_argument("pks", nargs="*", metavar="pk", help="default: every row")
        triggers.add_arguments(add("triggers", triggers.HELP))
        one = add("inspect", "Show one row's tier, expiry, locks and holders. Changes nothing.")
        one.add_argument("model", help="such as shop.Product")
        one.add_argument("pk")
        verify = add("verify", "Compare cached rows and results with the database. Exits 1 on a difference.")
        verify.add_argument("models", nargs="*", metavar="model", help="default: all")
        verify.add_argument(
            "--repair", action="store_true", help="drop what differs, and what can't be compared"
        )

    def check(self, *args: Any, **options: Any) -> None:
        try:
            super().check(*args, **options)
        except SystemCheckError as error:
            error.returncode = FAILED
            raise

    @unobserved()
    def handle(self, *args: object, command: str, **options: object) -> None:
        self._options = options
        try:
            if command != "triggers":
                runtime()
            getattr(self, "_act" if command in ACTIONS else f"_{command}")(command=command, **options)
        except (Refused, Unavailable) as error:
            raise CommandError(str(error), returncode=FAILED) from error
        except Unserved as error:
            cause = f"The cache can't be used: {error.reason}. {runtime().breaker.cause}"
            raise CommandError(cause.strip(), returncode=FAILED) from error
        except Error as error:
            raise CommandError(f"The database failed: {error}", returncode=FAILED) from error

    def _print(self, data: object, text: str) -> None:
        self.stdout.write(json.format(json.encode(data)).decode() if self._options["json"] else text)

    def _progress(self, total: int, unit: str) -> "tqdm[NoReturn]":
        """Return a bar that shows only on a terminal, and only once the work has taken a moment."""
        hidden = True if self._options["verbosity"] == 0 else None
        return tqdm(total=total, unit=unit, unit_scale=True, delay=0.5, leave=False, disable=hidden)

    def _status(self, sample: int, everything: bool, **_: object) -> None:
        link = runtime().link
        history: fleet.History = {}
        slow_log = largest = None
        computed = []
        with suppress(RedisAway):
            history = fleet.history(runtime(), minutes=60, step=60)
            computed = busiest(fleet.history(runtime(), minutes=60, step=60, blocks=True))
            slow_log, largest = server.slow_log(link), server.largest(link, sample)
        now = health(proving=True)
        unserved = {label: why for label, model in guarded_models().items() if (why := why_not_served(model))}
        unserved |= {label: why for each in now.databases for label, why in each.tables.items()}
        labels = [] if now.breaker_open else sorted({*guarded_models(), *history})
        models = {label: fleet.figures(fleet.total(history.get(label, []))) for label in labels}
        data = {name: value for name, value in asdict(now).items() if name != "rows"}
        data |= {"models": models, "not_served": unserved, "slow_log": slow_log, "largest": largest}
        data["blocks"] = [each._asdict() for each in computed]
        data["switched_off"] = off = shortcuts.switched_off()
        self._print(data, console.status(now, off, models, unserved, computed, slow_log, largest, everything))
        serving = shortcuts.SERVING.name
        if problems := now.problems + ([f"No read is served: {off[serving]}."] if serving in off else []):
            raise CommandError(" ".join(problems), returncode=FOUND)

    def _triggers(self, **options: object) -> None:
        data, text, left = triggers.run(options)
        if text or options["json"]:
            self._print(data, text)
        if left:
            raise CommandError(left, returncode=FOUND)

    def _advise(self, limit: int, everything: bool, **_: object) -> None:
        self._print(*advise.run(limit, everything))

    def _hot(self, model: str | None, limit: int, **_: object) -> None:
        label = find_model(model)._meta.label if model else None
        rows = [row for row in fleet.Fleet(runtime()).rows() if label in (None, row.model)]
        rows = rows[:limit] + [row for row in rows[limit:] if row.pinned_by]
        self._print(rows, console.rows(rows))

    def _act(self, command: str, model: str, pks: list[str], database: str | None, **_: object) -> None:
        rows = select(find_model(model), pks, database)
        total = rows.count() if command == "warm" else 0
        with self._progress(total, " rows") as bar:
            outcome = act(command, rows, len(set(pks)), bar.update)
        data = {"action": command, "model": rows.model._meta.label, "rows": outcome.rows}
        self._print(data, outcome.message)

    def _inspect(self, model: str, pk: str, database: str | None, **_: object) -> None:
        found = inspect(find_model(model), pk, database)
        self._print(found, console.inspection(found))

    def _verify(self, models: list[str], repair: bool, database: str | None, **_: object) -> None:
        chosen, skipped = [], {}
        everything = sorted(registry().served, key=lambda model: model._meta.label)
        for model in map(find_model, models) if models else everything:
            if not models and (why := why_not_served(model)):
                skipped[model._meta.label] = why
                continue
            with reaching(select(model, database=database)) as cached:
                chosen.append(cached)
        if not chosen:
            causes = ", ".join(Counter(skipped.values())) or "no model is guarded"
            raise Refused(f"Nothing can be verified: {causes}.")
        with self._progress(sum(each.keys for each in server.servers(runtime().link)), " keys") as bar:
            report: Report = Verification(chosen, repair).run(bar.update)
        differences = [each._asdict() for each in report.differences]
        data = vars(report) | {"compared": dict(report.compared), "differences": differences}
        self._print(data | {"not_served": skipped}, console.report(report, skipped))
        if report.differing and not repair:
            raise CommandError("The cache differs from the database. --repair mends it.", returncode=FOUND)
