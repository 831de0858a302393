"""What a statement that no compiler named may do, judged from its text. When in doubt, it writes."""

import re
from enum import Enum, auto
from functools import lru_cache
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


class Lock(Enum):
    """What a statement does about the locks by which an application orders its own reads and writes."""

    NONE = auto()
    FOR_TRANSACTION = auto()
    FOR_SESSION = auto()
    RELEASE = auto()
    RELEASE_ALL = auto()


class Statement(NamedTuple):
    kind: Kind
    reach: Reach = Reach.NOTHING
    may_commit: bool = False
    verb: str = ""
    # The names of the functions that it may call, apart from the commonest built-in ones.
    calls: frozenset[str] = frozenset()
    lock: Lock = Lock.NONE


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
_EMPTY_SCHEMA = re.compile(r"""create schema (?:if not exists )?(?:\w+|"[^"]+");?""")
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

_BUILT_IN = frozenset(
    "select from where and or not in on as by join using exists values set when then else over filter union"
    " all any distinct having count sum min max avg cast coalesce upper lower version convert_tz".split()
)
_LAST_NAME = re.compile(r"[\s\"`]*([\w$]+)")
_WORD = re.compile(r"[\w$]+")
_ROW_LOCK = re.compile(r"for\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b")
_SHARE_MODE = re.compile(r"lock\s+in\s+share\s+mode")
_LOCK_TABLE = re.compile(r"(?:^|;)\s*lock\s")
_COPY_OUT = re.compile(r"\bto\s+stdout\b")
_LOCKING_FUNCTIONS = {
    f"pg_{name}{mode}": lock
    for mode in ("", "_shared")
    for name, lock in {
        "advisory_xact_lock": Lock.FOR_TRANSACTION,
        "try_advisory_xact_lock": Lock.FOR_TRANSACTION,
        "advisory_lock": Lock.FOR_SESSION,
        "try_advisory_lock": Lock.FOR_SESSION,
        "advisory_unlock": Lock.RELEASE,
    }.items()
} | {
    "pg_advisory_unlock_all": Lock.RELEASE_ALL,
    "get_lock": Lock.FOR_SESSION,
    "release_lock": Lock.RELEASE,
    "release_all_locks": Lock.RELEASE_ALL,
}

# The verdicts on this many statements, each of at most this length, are remembered.
_REMEMBERED, _REMEMBERED_LENGTH = 1024, 8192


def classify(sql: str) -> Statement:
    return _remembered(sql) if len(sql) <= _REMEMBERED_LENGTH else _judge(sql)


def _judge(sql: str) -> Statement:
    text = sql.lower()
    start = _START.match(text)
    if start is None:
        return Statement(Kind.OTHER, Reach.EVERYTHING, may_commit=True)
    verb, text = start[1], text[start.start(1) :]
    calls = _calls(text)
    return _classify(verb, text)._replace(verb=verb, calls=calls, lock=_lock(text, calls))


_remembered = lru_cache(_REMEMBERED)(_judge)


def _calls(text: str) -> frozenset[str]:
    """Each name is read backwards from its parenthesis, which is far quicker than a search for it."""
    names = (_LAST_NAME.match(before[:-100:-1]) for before in text.split("(")[:-1])
    return frozenset([name[1][::-1] for name in names if name]) - _BUILT_IN


def _lock(text: str, calls: frozenset[str]) -> Lock:
    if locks := [_LOCKING_FUNCTIONS[name] for name in calls if name in _LOCKING_FUNCTIONS]:
        return min(locks, key=lambda lock: lock.value)
    is_locking = (
        _ROW_LOCK.search(text) or _SHARE_MODE.search(text) or ("lock" in text and _LOCK_TABLE.search(text))
    )
    return Lock.FOR_TRANSACTION if is_locking else Lock.NONE


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _classify(verb: str, text: str) -> Statement:
    if ";" in text.rstrip("; \t\r\n") and (several := _classify_several(verb, text)):
        return several
    if verb in _READS or (
        verb in _READS_UNLESS_WRITING and not (_WRITING.search(text) or _OPAQUE.search(text))
    ):
        return Statement(Kind.OTHER if verb == "analyze" else Kind.READ)  # on MySQL, ANALYZE TABLE commits
    if verb == "copy" and _COPY_OUT.search(text) and not _WRITING.search(text):
        return Statement(Kind.READ)
    if verb in _WRITES or verb == "with":
        return Statement(Kind.WRITE, Reach.EVERYTHING if _TABLE_PARAMETER.search(text) else Reach.MENTIONED)
    if verb in ("savepoint", "release") or (verb == "rollback" and _ROLLBACK_TO.search(text)):
        return Statement(Kind.SAVEPOINT, may_commit=verb == "release")
    if verb in ("rollback", "abort"):
        return Statement(Kind.ROLLBACK)
    return Statement(Kind.OTHER, _reach(verb, text), may_commit=verb not in _DDL | _HARMLESS)


def _classify_several(verb: str, text: str) -> Statement | None:
    """Return None if what follows the first semicolon, which may stand in a literal, can't matter."""
    rest = text.partition(";")[2]
    if _OPAQUE.search(rest):
        return Statement(Kind.OTHER, Reach.EVERYTHING, may_commit=True)
    if not (_WRITING.search(rest) or _ANY_CHANGE.search(rest)):
        return None
    is_opaque = verb not in _READS | _WRITES | {"with"} and _reach(verb, text) is Reach.EVERYTHING
    return Statement(Kind.OTHER, Reach.EVERYTHING if is_opaque else Reach.MENTIONED, may_commit=True)


def _reach(verb: str, text: str) -> Reach:
    if _OPAQUE.search(text):
        return Reach.NOTHING if _EMPTY_SCHEMA.fullmatch(text) else Reach.EVERYTHING
    if verb == "set" and text.split()[1:2] == ["statement"]:  # MariaDB's SET STATEMENT ... FOR UPDATE ...
        return Reach.MENTIONED
    if verb in _HARMLESS or verb in _COMMITS or _INDEX.match(text):
        return Reach.NOTHING
    return Reach.MENTIONED if verb in _DDL or verb in _READS_UNLESS_WRITING else Reach.EVERYTHING


def leaves_open(text: str, was_open: bool) -> bool:
    """Return whether a transaction begun in SQL is open afterwards. MySQL's drivers can't tell."""
    start = _START.match(text)
    text = text[start.start(1) :] if start else text
    if boundaries := _BOUNDARY.findall(text):
        return boundaries[-1] in ("begin", "start") or text.rstrip("; ").endswith("and chain")
    is_definition = start is not None and start[1] in _DDL | {"lock", "optimize", "grant", "revoke"}
    return was_open and not (is_definition and "temporary" not in text)
