"""What django-redis's client classes are given in place of a redis-py client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self

import redis
from django.core.exceptions import ImproperlyConfigured
from django_redis.util import CacheKey
from redis.commands.core import CoreCommands
from redis.connection import Encoder, parse_url  # type: ignore[attr-defined]
from redis.exceptions import ResponseError

from cacheguard.backend import transport
from cacheguard.backend.keyspace import FILL_PREFIX, companion, companion_pattern
from cacheguard.backend.transport import BATCH, Routed
from cacheguard.core.client.link import Link
from cacheguard.core.runtime import Runtime, runtime_for

# Each of these is preceded by the revocation of its key's fill token. In the other order, a result that
# was computed before a delete could be stored between the two.
_REVOKING = frozenset(
    "SET SETEX PSETEX SETNX GETSET GETDEL DEL UNLINK INCRBY DECRBY INCRBYFLOAT EVAL "
    "EXPIRE PEXPIRE EXPIREAT PEXPIREAT".split()
)
_READS = frozenset(("GET", "MGET", "EXISTS"))
_ENCODER = Encoder("utf-8", "strict", decode_responses=False)  # type: ignore[no-untyped-call]

# A method for each of Redis's commands. Its annotations allow only redis-py's own clients as `self`.
_CommandSet: Any = CoreCommands
# The arguments of a command, and the options for parsing its reply.
Call = tuple[Sequence[Any], dict[str, Any]]


class FillKey(CacheKey):  # type: ignore[misc]
    """Setting this key calls `keep`, with whatever the alias's client class made of value and timeout."""

    keep: Callable[[bytes, int | None], bool]


@cache
def _parsers() -> Mapping[str, Callable[..., Any]]:
    return redis.Redis(protocol=2).response_callbacks


def _timeouts(params: Mapping[str, Any]) -> dict[str, float]:
    """The timeouts that an alias sets for itself, with django-redis's precedence."""
    location, options = params.get("LOCATION", ""), params.get("OPTIONS", {})
    try:
        urls = location.split(",") if isinstance(location, str) else location
        first, *_ = [parse_url(url.strip()) for url in urls]  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, AttributeError):
        first = None
    if first is None:  # raised out here, because the parser's own error may quote the password
        raise ImproperlyConfigured(
            "A cache's LOCATION must be a URL that starts with redis://, rediss:// or unix://, "
            "with any special characters in its password percent-encoded."
        )
    given = options.get("CONNECTION_POOL_KWARGS", {}) | first
    timeouts = {}
    for name in ("socket_timeout", "socket_connect_timeout"):
        if seconds := given.get(name) or options.get(name.upper()):
            if not isinstance(seconds, int | float) or seconds < 0:
                raise ImproperlyConfigured(f"{name.upper()} must be seconds above 0, not {seconds!r}.")
            timeouts[name] = seconds
    if "socket_timeout" in timeouts:
        timeouts.setdefault("socket_connect_timeout", timeouts["socket_timeout"])
    return timeouts


class Commands(_CommandSet):  # type: ignore[misc]
    """Holds no connection, so it is cheap to make, and safe across threads and forks."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params
        self._timeouts = _timeouts(params)

    @property
    def runtime(self) -> Runtime:
        return runtime_for(self._params, self._timeouts)

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self.execute_all([(args, options)])[0]

    def execute_all(self, calls: Sequence[Call], raise_on_error: bool = True) -> list[Any]:
        link = self.runtime.link
        if link.breaker.is_open and not all(args[0] in _READS for args, _ in calls):
            transport.revive(link)
        routed: list[Routed] = []
        positions = []
        for args, _ in calls:
            routed += _route(link, args)
            positions.append(len(routed) - 1)
        replies = transport.send(link, routed)
        for reply in replies if raise_on_error else ():
            if isinstance(reply, ResponseError):
                raise reply
        return [_parse(call, replies[at]) for call, at in zip(calls, positions, strict=True)]

    def pipeline(self, transaction: bool = False) -> "Batch":
        return Batch(self)

    def get_encoder(self) -> Encoder:
        return _ENCODER

    def set(self, name: Any, value: Any, *args: Any, **options: Any) -> Any:
        if isinstance(name, FillKey):
            return name.keep(_encode(value), options.get("px"))
        return super().set(name, value, *args, **options)

    def mget(self, keys: Any, *more: Any) -> Any:
        names = [keys, *more] if isinstance(keys, str | bytes) else [*keys, *more]
        size = 1 if self.runtime.link.topology.sharded else BATCH
        calls: list[Call] = [(("MGET", *names[at : at + size]), {}) for at in range(0, len(names), size)]
        return [value for values in self.execute_all(calls) for value in values]

    def delete(self, *names: Any) -> Any:
        return sum(self.execute_all([(("DEL", name), {}) for name in names]))

    def keys(self, pattern: Any = "*", **_: Any) -> Any:
        return list(dict.fromkeys(self.scan_iter(pattern)))

    def scan_iter(self, match: Any = None, count: int | None = None, *_: Any, **__: Any) -> Iterator[Any]:
        """Leaves out the slots and all else under the core's prefix."""
        ours = self.runtime.link.key("")
        for batch in self.scan_batches(match or "*", count):
            yield from (key for key in batch if not key.startswith(ours))

    def scan_batches(self, pattern: str, count: int | None = None) -> Iterator[list[bytes]]:
        link = self.runtime.link
        for node in transport.survey(link):
            cursor = None
            while cursor != b"0":
                scan = ("SCAN", cursor or 0, "MATCH", _encode(pattern), "COUNT", min(count or BATCH, BATCH))
                cursor, keys = transport.send_to(link, node, scan)
                yield keys

    def revoke_fills(self, pattern: str) -> None:
        """A key that is still being computed does not exist, so no scan for it would find it."""
        link = self.runtime.link
        for batch in self.scan_batches(companion_pattern(link, FILL_PREFIX, pattern)):
            transport.send(link, [(name, ("DEL", name)) for name in batch])

    def script_load(self, script: Any) -> Any:
        link = self.runtime.link
        loaded = [
            transport.send_to(link, node, ("SCRIPT", "LOAD", script)) for node in transport.survey(link)
        ]
        return loaded[0].decode()


class Batch(_CommandSet):  # type: ignore[misc]
    """A pipeline. It is no transaction, since its keys may be on several servers."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._calls: list[Call] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._calls = []

    def execute_command(self, *args: Any, **options: Any) -> Self:
        self._calls.append((args, options))
        return self

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        calls, self._calls = self._calls, []
        return self._commands.execute_all(calls, raise_on_error) if calls else []


def _encode(argument: Any) -> bytes:
    return bytes(_ENCODER.encode(argument))  # type: ignore[no-untyped-call]


def _route(link: Link, args: Sequence[Any]) -> list[Routed]:
    verb, *rest = args
    command = (*verb.split(), *map(_encode, rest))
    at = 3 if verb.startswith("EVAL") else 1
    key = _encode(args[at]) if at < len(args) else b""
    if verb not in _REVOKING:
        return [(key, command)]
    slot = link.key(companion(link, FILL_PREFIX, key.decode(errors="replace")))
    return [(slot, ("DEL", slot)), (key, command)]


def _parse(call: Call, reply: Any) -> Any:
    (verb, *_), options = call
    parser = _parsers().get(verb)
    if parser is None or isinstance(reply, ResponseError):
        return reply
    return parser(reply, **{name: value for name, value in options.items() if name != "keys"})
