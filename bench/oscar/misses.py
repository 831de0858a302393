"""Tells why reads reached the database, and whether a miss loaded the same answer as the time before."""

import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any
from unittest import mock

import psycopg

from bench.counting import is_select
from bench.report import table
from cacheguard import explain

FIRST, CHANGED, UNCHANGED, NOT_A_MISS = "first load", "changed", "unchanged", "not a miss"

# A fill's checks of the session and the catalogue follow its query, as a second statement.
_WRAPPED = re.compile(r"(.*)\n; SELECT CAST", re.DOTALL)


class MissLog:
    def __init__(self) -> None:
        self._answers: dict[str, int] = {}
        self._is_counting = False
        self._selects: Counter[tuple[str, str]] = Counter()
        self._reads: Counter[tuple[str, str, str]] = Counter()

    def selects(self) -> Counter[tuple[str, str]]:
        """Return the SELECTs that requests waited for, by outcome and SQL."""
        return self._selects

    def reads(self) -> Counter[tuple[str, str, str]]:
        """Return the reads that explain() says the database answered, by reason, model and SQL."""
        return self._reads

    @contextmanager
    def remembering(self) -> Iterator[None]:
        execute = psycopg.Cursor.execute

        def watched(cursor: psycopg.Cursor[Any], sql: Any, params: Any = None, **options: Any) -> object:
            execute(cursor, sql, params, **options)
            if is_select(sql):
                self._note(str(sql), params, cursor)
            return cursor

        with mock.patch.object(psycopg.Cursor, "execute", watched):
            yield

    def __enter__(self) -> None:
        """Count what one request does."""
        self._request = ExitStack()
        self._told = self._request.enter_context(explain())
        self._is_counting = True

    def __exit__(self, *exc_info: object) -> None:
        self._is_counting = False
        self._request.close()
        self._reads.update(
            (read.reason, read.model, _shorten(read.sql)) for read in self._told if read.tier == "database"
        )

    def _note(self, sql: str, params: Any, cursor: psycopg.Cursor[Any]) -> None:
        outcome, wrapped = NOT_A_MISS, _WRAPPED.match(sql)
        sql = wrapped[1] if wrapped else sql
        if _is_filling():
            if not wrapped:
                raise LookupError(f"A fill no longer ends in the words that this looks for: {sql}")
            # A filter on the present moment is the same question each time.
            question = repr([sql, *(each for each in params or () if not isinstance(each, datetime))])
            answer, before = _digest(cursor), self._answers.get(question)
            self._answers[question] = answer
            outcome = FIRST if before is None else UNCHANGED if before == answer else CHANGED
        if self._is_counting and threading.current_thread() is threading.main_thread():
            self._selects[outcome, _shorten(sql)] += 1


def show_outcomes(selects: Counter[tuple[str, str]]) -> float:
    """Return the percentage of the reloads that found the same answer as before."""
    outcomes = Counter(outcome for outcome, _ in selects.elements())
    names = {
        NOT_A_MISS: "not cacheable, or cacheguard's own",
        FIRST: "a miss that was never loaded before",
        CHANGED: "a miss that reloaded a changed answer",
        UNCHANGED: "a miss that reloaded an unchanged answer",
    }
    table(["why a SELECT ran", "SELECTs"], ([name, outcomes[outcome]] for outcome, name in names.items()))
    return 100 * outcomes[UNCHANGED] / max(1, outcomes[UNCHANGED] + outcomes[CHANGED])


def _is_filling() -> bool:
    modules = {frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe())}
    return "cacheguard.core.read.fill" in modules


def _digest(cursor: psycopg.Cursor[Any]) -> int:
    result = cursor.pgresult
    assert result is not None
    cells = (
        result.get_value(row, column) for row in range(result.ntuples) for column in range(result.nfields)
    )
    return hash(tuple(cells))


def _shorten(sql: str) -> str:
    """Leave out the plain columns, the quotes, and the values."""
    sql = re.sub(r'(?:"\w+"\."\w+", ){3,}', "..., ", " ".join(sql.split())).replace('"', "")
    return re.sub(r"\((?:%s, )+%s\)", "(%s, ...)", sql)
