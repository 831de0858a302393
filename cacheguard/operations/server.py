"""Redis's own figures. A command that it forbids leaves a gap, and does not open the breaker."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from django.db import Error

from cacheguard.core.client.link import Link
from cacheguard.core.client.node import Command, Node
from cacheguard.core.client.script import Script
from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.core.slots import scripts
from cacheguard.core.slots.inspection import describe
from cacheguard.core.slots.quotas import QUOTA_PREFIX
from cacheguard.operations.targets import guarded_models
from cacheguard.reads.routing import locate
from cacheguard.reads.rows import CachedModel

SHOWN = 5
SAMPLE = 5000
_SCAN_STEP = 500


@dataclass(frozen=True)
class Server:
    version: str
    used_memory: int
    max_memory: int
    eviction_policy: str
    evicted_keys: int
    keys: int


@dataclass(frozen=True)
class SlowCommand:
    at: datetime
    milliseconds: float
    # Never its arguments, which hold cached values and other people's keys.
    command: str


@dataclass
class LargeValue:
    size: int
    # For a row, its model's label. Other slots are only described.
    what: str
    database: str = ""
    pk: str = ""
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = f"{self.what} {self.pk}" if self.pk else self.what


@dataclass(frozen=True)
class Largest:
    values: list[LargeValue]
    examined: int
    # Whether every key was looked at.
    complete: bool


def _primaries(link: Link) -> list[Node]:
    with link.guarded():
        return list(link.topology.primaries())


def _ask(link: Link, node: Node, commands: Sequence[Command]) -> list[object]:
    """A shard that is away gives None for each command, so that the others are still shown."""
    with suppress(RedisAway), link.guarded(node):
        return node.pipeline(commands)
    return [None] * len(commands)


def servers(link: Link) -> list[Server]:
    """Return the figures of each primary that tells them."""
    replies = [_ask(link, node, [("INFO",), ("DBSIZE",)]) for node in _primaries(link)]
    return [_server(info, keys) for info, keys in replies if isinstance(info, bytes)]


def _server(reply: bytes, keys: object) -> Server:
    info = dict(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())
    return Server(
        version=info.get("valkey_version") or info.get("redis_version", ""),
        used_memory=int(info.get("used_memory", 0)),
        max_memory=int(info.get("maxmemory", 0)),
        eviction_policy=info.get("maxmemory_policy", ""),
        evicted_keys=int(info.get("evicted_keys", 0)),
        keys=keys if isinstance(keys, int) else 0,
    )


def slow_log(link: Link) -> list[SlowCommand] | None:
    """Return the latest entries, or None if Redis won't tell."""
    replies = [_ask(link, node, [("SLOWLOG", "GET", SHOWN)])[0] for node in _primaries(link)]
    if not (logs := [reply for reply in replies if isinstance(reply, list)]):
        return None
    entries = [
        SlowCommand(datetime.fromtimestamp(at, UTC), microseconds / 1000, _command_name(arguments))
        for log in logs
        for _, at, microseconds, arguments, *_ in log
    ]
    return heapq.nlargest(SHOWN, entries, key=lambda entry: entry.at)


def _command_name(arguments: list[bytes]) -> str:
    command = arguments[0].decode(errors="replace").upper()
    for name, script in vars(scripts).items():
        if isinstance(script, Script) and arguments[1:2] == [script.sha]:
            return f"{command} (cacheguard's {name.lower()})"
    return command


def largest(link: Link, sample: int = SAMPLE) -> Largest:
    """Find our largest values among about `sample` of each primary's keys."""
    top: list[tuple[int, bytes]] = []
    examined, complete = 0, True
    prefix, bookkeeping = link.key(""), (link.key("{"), link.key(QUOTA_PREFIX))
    for node in _primaries(link):
        ended = False
        for keys, ended in _scan(link, node, sample):  # noqa: B007
            ours = [key for key in keys if key.startswith(prefix) and not key.startswith(bookkeeping)]
            sizes = _ask(link, node, [("MEMORY", "USAGE", key, "SAMPLES", 0) for key in ours]) if ours else []
            sized = [(size, key) for size, key in zip(sizes, ours, strict=True) if isinstance(size, int)]
            top, examined = heapq.nlargest(SHOWN, {*top, *sized}), examined + len(keys)
        complete &= ended
    values = [_describe(size, key.decode(errors="replace").removeprefix(link.prefix)) for size, key in top]
    return Largest(values, examined, complete)


def _scan(link: Link, node: Node, sample: int) -> Iterator[tuple[list[bytes], bool]]:
    """Scan with no MATCH, so that the work is bounded however few of the keys are ours."""
    cursor = b"0"
    for _ in range(0, sample, _SCAN_STEP):
        (reply,) = _ask(link, node, [("SCAN", cursor, "COUNT", _SCAN_STEP)])
        if not isinstance(reply, list):
            return
        cursor, keys = reply
        yield keys, cursor == b"0"
        if cursor == b"0":
            return


def _describe_row(size: int, cached: CachedModel, name: str) -> LargeValue:
    key: str | None = name.removeprefix(cached.rows.prefix)
    if key and not cached.primary.key.is_numeric:
        payload = describe(cached.runtime.link, name, cached.rows.variant).payload
        key = cached.primary.key_stored_in(key, payload or b"")
    return LargeValue(size, cached.label, cached.alias, key or "")


def _describe(size: int, name: str) -> LargeValue:
    if name.startswith("cached:"):
        return LargeValue(size, f"{name.split(':')[1]}(), a result")
    models = sorted(guarded_models().values(), key=lambda each: (each._meta.proxy, len(each._meta.parents)))
    for model in models:
        with suppress(Unserved, Error):
            cached, _ = locate(model, None, {})
            if name.startswith(cached.rows.prefix):
                return _describe_row(size, cached, name)
            if name.startswith(cached.slots.result_prefix(cached.tables[0])):
                return LargeValue(size, f"{cached.label}, a query's result")
            if any(name.startswith(index.source.prefix) for index in cached.uniques):
                return LargeValue(size, f"{cached.label}, a unique key")
    return LargeValue(size, "another slot")
