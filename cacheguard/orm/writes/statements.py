"""What a statement that no compiler named may do, judged from its text. When in doubt, it writes."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    READ = auto()
    # Changes rows, and can run inside a transaction.
    WRITE = auto()
    SAVEPOINT = auto()
    ROLLBACK = auto()
    # DDL, transaction control, procedures, and several statements in one.
    OTHER = auto()


class Reach(Enum):
    NOTHING = auto()
    MENTIONED = auto()
    EVERYTHING = auto()


class Statement(NamedTuple):
    kind: Kind
    reach: Reach = Reach.NOTHING
    may_commit: bool = False
    verb: str = ""


# A comment with a comment inside, or with code for MySQL, is not skipped: the statement is then unknown.
_START = re.compile(r"(?:[\s(;]|--[^\n]*\n|#[^\n]*\n|/\*(?!m?!)(?:(?!/\*|\*/).)*\*/)*+([a-z]+)", re.DOTALL)
_WRITING = re.compile(r"\b(?:insert|(?<!for )(?<!for no key )update|delete|merge|replace\b(?!\s*\())\b")
_OPAQUE = re.compile(
    r"\b(?:call|do\s+(?:\$|'|language)|execute(?!\s+(?:function|procedure)))|\bdrop\s+(?:schema|database|owned)\b"
    r"|\b(?:alter|create)\s+schema\b|\balter\s+type\b|\bcommit\s+prepared\b|\btruncate\b.*\bcascade\b",
    re.DOTALL,
)
_ANY_CHANGE = re.compile(
    r"\b(?:create|alter|drop|truncate|rename|copy|load|begin|start|commit|end|rollback|set)\b"
)
# As with psycopg2's AsIs.
_TABLE_PARAMETER = re.compile(r"\b(?:update|into|delete\s+from)\s+%[s(]")
_ROLLBACK_TO = re.compile(r"\bto\b")
_INDEX = re.compile(r"(?:create|drop)\s+(?:unique\s+)?index\b")
_BOUNDARY = re.compile(r"(?:^|;)\s*(begin|start|commit|rollback)\b(?!\s+(?:to|not)\b)")

_READS = frozenset(
    "select values table show describe desc pragma declare fetch move close listen unlisten notify"
    " deallocate".split()
)
_READS_UNLESS_WRITING = frozenset({"with", "explain", "analyze"})
_WRITES = frozenset("insert update delete replace merge copy load".split())
_COMMITS = frozenset({"commit", "end"})
_HARMLESS = frozenset(
    "begin start set reset discard use lock unlock vacuum reindex checkpoint cluster optimize comment"
    " grant revoke prepare attach detach kill flush check checksum".split()
)
_DDL = frozenset("create alter drop truncate rename refresh".split())

READ = Statement(Kind.READ)


def is_plain_select(sql: object) -> bool:
    """A quick test that nearly all of Django's own reads pass."""
    return (
        type(sql) is str
        and sql.startswith("SELECT")
        and ";" not in sql
        and "set_config" not in sql
        and "SET_CONFIG" not in sql
    )


def text_of(sql: object, driver_connection: object) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace").lower()
    as_string = getattr(sql, "as_string", None)
    return str(as_string(driver_connection) if as_string else sql).lower()


def classify(text: str) -> Statement:
    """`text` is in lower case."""
    start = _START.match(text)
    if start is None:
        return Statement(Kind.OTHER, Reach.EVERYTHING, may_commit=True)
    return _classify(start[1], text[start.start(1) :])._replace(verb=start[1])


def _classify(verb: str, text: str) -> Statement:
    if ";" in text.rstrip("; \t\r\n") and (several := _classify_several(verb, text)):
        return several
    if verb in _READS or (
        verb in _READS_UNLESS_WRITING and not (_WRITING.search(text) or _OPAQUE.search(text))
    ):
        return Statement(Kind.OTHER) if verb == "analyze" else READ  # on MySQL, ANALYZE TABLE commits
    if verb in _WRITES or verb == "with":
        return Statement(Kind.WRITE, Reach.EVERYTHING if _TABLE_PARAMETER.search(text) else Reach.MENTIONED)
    if verb in ("savepoint", "release") or (verb == "rollback" and _ROLLBACK_TO.search(text)):
        return Statement(Kind.SAVEPOINT, may_commit=verb == "release")
    if verb in ("rollback", "abort"):
        return Statement(Kind.ROLLBACK)
    return Statement(Kind.OTHER, _reach(verb, text), may_commit=verb not in _DDL | _HARMLESS)


def _classify_several(verb: str, text: str) -> Statement | None:
    """None if what follows the first semicolon, which may stand in a literal, can't matter."""
    rest = text.partition(";")[2]
    if _OPAQUE.search(rest):
        return Statement(Kind.OTHER, Reach.EVERYTHING, may_commit=True)
    if not (_WRITING.search(rest) or _ANY_CHANGE.search(rest)):
        return None
    is_opaque = verb not in _READS | _WRITES | {"with"} and _reach(verb, text) is Reach.EVERYTHING
    return Statement(Kind.OTHER, Reach.EVERYTHING if is_opaque else Reach.MENTIONED, may_commit=True)


def _reach(verb: str, text: str) -> Reach:
    if _OPAQUE.search(text):
        return Reach.EVERYTHING
    if verb == "set" and text.split()[1:2] == ["statement"]:  # MariaDB's SET STATEMENT ... FOR UPDATE ...
        return Reach.MENTIONED
    if verb in _HARMLESS or verb in _COMMITS or _INDEX.match(text):
        return Reach.NOTHING
    return Reach.MENTIONED if verb in _DDL or verb in _READS_UNLESS_WRITING else Reach.EVERYTHING


def leaves_open(text: str, was_open: bool) -> bool:
    """Whether a transaction begun in SQL is open afterwards, for MySQL, whose drivers can't tell."""
    start = _START.match(text)
    text = text[start.start(1) :] if start else text
    if boundaries := _BOUNDARY.findall(text):
        return boundaries[-1] in ("begin", "start") or text.rstrip("; ").endswith("and chain")
    is_ddl = start is not None and start[1] in _DDL | {"lock", "optimize", "grant", "revoke"}
    return was_open and not (is_ddl and "temporary" not in text)
