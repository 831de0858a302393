"""What django-redis's client classes are given in place of a redis-py client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from operator import attrgetter
from typing import Any, Self

import redis
from django_redis.util import CacheKey
from msgspec import Struct
from redis.commands.core import CoreCommands
from redis.connection import Encoder  # type: ignore[attr-defined]
from redis.exceptions import ResponseError
from redis.typing import EncodableT

from cacheguard.backend.store import Store, store_for, store_name
from cacheguard.core.client.exchange import Request
from cacheguard.core.client.options import Options
from cacheguard.core.client.transport import BATCH
from cacheguard.core.errors import RedisAway

# The commands that change a value. Each is preceded by the revocation of its key's fill token. In the other
# order, a result that was computed before a delete could be stored between the two.
_WRITING = frozenset(
    "SET SETEX PSETEX SETNX GETSET GETDEL DEL UNLINK INCRBY DECRBY INCRBYFLOAT EVAL "
    "EXPIRE PEXPIRE EXPIREAT PEXPIREAT SDIFFSTORE SINTERSTORE SUNIONSTORE".split()
)
# These may be sent again when their connection breaks, unless they are conditional.
_REPEATABLE = frozenset("GET MGET EXISTS TTL PTTL SET DEL EXPIRE PEXPIRE PERSIST".split())
_ENCODER = Encoder("utf-8", "strict", decode_responses=False)  # type: ignore[no-untyped-call]
_verb_of = attrgetter("verb")

# A method for each of Redis's commands. Its annotations allow only redis-py's own clients as `self`.
_CommandSet: Any = CoreCommands


class RedisCall(Struct):
    verb: str
    arguments: Sequence[EncodableT]
    # For parsing its reply.
    options: Mapping[str, object] = {}


class FillKey(CacheKey):  # type: ignore[misc]
    """Setting this key calls `keep`, with whatever the alias's client class made of value and timeout."""

    keep: Callable[[bytes, int | None], bool]


@cache
def _parsers() -> Mapping[str, Callable[..., object]]:
    return redis.Redis(protocol=2).response_callbacks


class Commands(_CommandSet):  # type: ignore[misc]
    """Holds no connection, so it is cheap to make, and safe across threads and forks."""

    def __init__(self, params: Options) -> None:
        """`params` is a normalized entry of `CACHES`."""
        self.params = params
        self._store_name = store_name(params)
        self._is_local: bool = params["OPTIONS"].get("LOCAL", False)

    def without_memory(self) -> "Commands":
        """Return the same server, such that every read asks Redis."""
        direct = copy(self)
        direct._is_local = False
        return direct

    @property
    def store(self) -> Store:
        return store_for(self._store_name, self.params)

    def execute_command(self, verb: str, *arguments: EncodableT, **options: object) -> object:
        return self.execute_all([RedisCall(verb, arguments, options)])[0]

    def execute_all(self, calls: Sequence[RedisCall], raise_on_error: bool = True) -> list[Any]:
        """Run commands in one round trip. Unless it is raised, an error takes the place of its reply."""
        store = self.store
        requests = wanted = list(map(_request, calls))
        try:
            if store.replay and not store.replay.replay_for(_keys_of(wanted)):
                raise RedisAway
            if _WRITING.isdisjoint(map(_verb_of, calls)):
                has_succeeded = store.send(requests)
            else:
                requests, written = [], []
                for call, request in zip(calls, wanted, strict=True):
                    if call.verb in _WRITING:
                        requests.append(store.revocation(request.key))
                        written.append(request.key)
                    requests.append(request)
                has_succeeded = store.write(requests, written)
        except RedisAway:
            raise store.unavailable() from None
        for request in () if has_succeeded else requests:
            if isinstance(request.reply, RedisAway):
                request.reply = store.unavailable()
            if raise_on_error and isinstance(request.reply, Exception):
                raise request.reply
        return list(map(_parse, calls, wanted))

    def pipeline(self, transaction: bool = False) -> "Batch":
        return Batch(self)

    def get_encoder(self) -> Encoder:
        return _ENCODER

    def set(
        self, name: str, value: EncodableT, *args: object, px: int | None = None, **options: object
    ) -> object:
        if isinstance(name, FillKey):
            return name.keep(_encode(value), px)
        return super().set(name, value, *args, **options, **({} if px is None else {"px": px}))

    def get(self, name: str) -> Any:
        held = self._held([key := _encode(name)])
        return held[key] if key in held else self.execute_command("GET", name)

    def mget(self, keys: str | Sequence[str], *more: str) -> list[bytes | None]:
        """The keys of a shard that is away are misses, and the others are still read."""
        names = list(map(_encode, [keys, *more] if isinstance(keys, str | bytes) else [*keys, *more]))
        found = self._held(names)
        if rest := [name for name in names if name not in found]:
            found.update(zip(rest, self._read_many(rest), strict=True))
        return [found[name] for name in names]

    def _held(self, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """A key that waits to be deleted must not be read before that, so then nothing comes from memory."""
        return store.held.read(keys) if self._is_local and not (store := self.store).replay else {}

    def _read_many(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self.store.raising():
            size = 1 if self.store.sharded else BATCH
        calls = [RedisCall("MGET", names[at : at + size]) for at in range(0, len(names), size)]
        values: list[bytes | None] = []
        for call, reply in zip(calls, self.execute_all(calls, raise_on_error=False), strict=True):
            if isinstance(reply, ResponseError):
                raise reply
            values += [None] * len(call.arguments) if isinstance(reply, Exception) else reply
        return values

    def delete(self, *names: str | bytes) -> int:
        return sum(self.execute_all([RedisCall("DEL", [name]) for name in names]))

    def keys(self, pattern: str = "*", **_: object) -> list[bytes]:
        return list(dict.fromkeys(self.scan_iter(pattern)))

    def scan_iter(self, match: str | None = None, count: int | None = None, **_: object) -> Iterator[bytes]:
        """Leave out the slots and all else under the core's prefix."""
        store = self.store
        with store.raising():
            for batch in store.scan_keys(_encode(match or "*"), count or BATCH):
                yield from (key for key in batch if not key.startswith(store.key("")))

    def script_load(self, script: str | bytes) -> str:
        store = self.store
        with store.raising(), store.guarded():
            store.topology.discover()
            requests = [
                Request(b"", ("SCRIPT", "LOAD", script), node=each) for each in store.topology.primaries()
            ]
        store.send(requests)
        # A shard that is away gets the script when it next says that it has none.
        for request in requests:
            if isinstance(request.reply, ResponseError):
                raise request.reply
            if isinstance(request.reply, bytes):
                return request.reply.decode()
        raise store.unavailable()


class Batch(_CommandSet):  # type: ignore[misc]
    """A pipeline. It is no transaction, since its keys may be on several servers."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._calls: list[RedisCall] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._calls = []

    def execute_command(self, verb: str, *arguments: EncodableT, **options: object) -> Self:
        self._calls.append(RedisCall(verb, arguments, options))
        return self

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        calls, self._calls = self._calls, []
        return self._commands.execute_all(calls, raise_on_error) if calls else []


def _encode(argument: EncodableT) -> bytes:
    if isinstance(argument, str):
        return argument.encode()
    return bytes(_ENCODER.encode(argument))  # type: ignore[no-untyped-call]


def _request(call: RedisCall) -> Request:
    arguments = list(map(_encode, call.arguments))
    at = 2 if call.verb.startswith("EVAL") else 0
    key = arguments[at] if at < len(arguments) else b""
    repeatable = call.verb in _REPEATABLE and b"NX" not in arguments
    return Request(key, (*call.verb.split(), *arguments), repeatable=repeatable)


def _keys_of(requests: Sequence[Request]) -> list[bytes]:
    reads = [each.arguments[1:] if each.arguments[0] == "MGET" else [each.key] for each in requests]
    return [key for keys in reads for key in keys if isinstance(key, bytes)]


def _parse(call: RedisCall, request: Request) -> object:
    parser, reply = _parsers().get(call.verb), request.reply
    if parser is None or isinstance(reply, Exception):
        return reply
    return parser(reply, **{name: value for name, value in call.options.items() if name != "keys"})
