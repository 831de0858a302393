"""Write locks, the invalidation log and process leases as Python calls. lua/log.lua describes the log."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from cacheguard.core.client.exchange import Request
from cacheguard.core.client.link import Call, Link
from cacheguard.core.client.script import Script
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.slots import scripts
from cacheguard.core.slots.source import Source, milliseconds
from cacheguard.core.slots.tokens import Tokens
from cacheguard.reasons import Reason

LOG = "{log}"
_KEYS = (LOG, f"{LOG}:leases")
# Every release has to spell these alike. `_backup_slots` says what they are for.
_BACKUP_SLOTS = [f"witness:{number}" for number in range(16)]

LEASE_LENGTH = 0.1
# An entry costs Redis several times as much in a script as in a plain HMGET. So while renewals find a number
# of entries in this range, each asks for that many in the plain way, and the script sends any others.
_FETCHED = range(8, 1000)

# For each slot, the source and the encoded value of its new row.
Rows = Mapping[str, tuple[Source, bytes]]


class Wakeup(NamedTuple):
    """One message that told a holder to drop slots."""

    request: str
    holder: str


class Position(NamedTuple):
    epoch: bytes
    entry: int
    backup_versions: list[list[bytes]]
    # Redis's time in milliseconds, when the log ended here.
    time: int = 0
    # How many entries the renewal found.
    news: int = 0


class Logged(NamedTuple):
    """One entry of the log. That of an earlier release has no time and no request."""

    slots: list[str]
    time: float = 0
    request: str = ""
    is_own: bool = False


class _Reply(Struct, array_like=True):
    # These four give each slot by its place in the call, from 0. A rival's write also has its age.
    had_rows: list[int]
    rivals: list[tuple[int, int]]
    stored: list[int]
    copies: list[tuple[int, str]]
    # Whether the slots are yet to be logged, and their holders to be woken.
    must_post: bool
    holders: list[tuple[str, list[str]]]
    woken: list[tuple[str, int]]
    is_logged: bool


_decode_reply = Decoder(_Reply).decode
_decode_woken = Decoder(list[tuple[str, int]]).decode
_decode_entry = Decoder(tuple[str, list[str]]).decode


class Revoked(Struct):
    """What came of locking or unlocking slots."""

    # The slots that were asked for, and then their copies.
    names: list[str]
    had_rows: set[str] = set()
    # For each slot that another process has locked, or wrote last: when that was, at the latest.
    rival_writes: dict[str, float] = {}
    stored: set[str] = set()
    # For each wakeup, when the lease that its holder had at that moment ends.
    woken: dict[Wakeup, float] = {}
    # Whether every process is told to drop slots. After an unlock, that means that the lock was lost.
    is_logged: bool = False

    def note(self, reply: _Reply, request: str, names: Sequence[str]) -> None:
        """Add the reply to one script, which was called with these slots."""
        name_at = names.__getitem__
        self.is_logged |= reply.is_logged
        self.had_rows.update(map(name_at, reply.had_rows))
        for at, age in reply.rivals:
            self.rival_writes[names[at]] = monotonic() - age / 1000
        self.stored.update(map(name_at, reply.stored))
        for at, number in reply.copies:
            if (name := copy_prefix(number) + names[at]) not in self.names:
                self.names.append(name)
        if reply.woken:
            self.woken |= _deadlines(request, reply.woken)


def copy_prefix(number: int | str) -> str:
    return f"copy:{number}:"


class InvalidationLog:
    def __init__(self, link: Link, tokens: Tokens) -> None:
        self._link = link
        self._tokens = tokens

    def lock(self, names: Iterable[str], token: str, is_tentative: bool = False) -> Revoked:
        return self._revoke(scripts.LOCK, names, token, (False, is_tentative), {})

    def unlock(
        self, names: Iterable[str], token: str, has_waited: bool, rows: Rows, is_retracted: bool = False
    ) -> Revoked:
        """`has_waited` says that the caller has waited for every holder that its lock found."""
        return self._revoke(scripts.UNLOCK, names, token, (has_waited, is_retracted), rows)

    def extend(self, names: Sequence[str], token: str) -> int:
        """Return how many writers have locked all of these slots, or 0 if Redis has lost this lock."""
        size = 1 if self._link.sharded else scripts.BATCH
        calls = [(scripts.EXTEND, names[at : at + size], [token]) for at in range(0, len(names), size)]
        return min(self._link.run_all(calls), default=1)

    def _revoke(
        self, script: Script, names: Iterable[str], token: str, flags: tuple[bool, bool], rows: Rows
    ) -> Revoked:
        link, revoked, done = self._link, Revoked(list(names)), 0
        size, log = (1, ()) if link.sharded else (scripts.BATCH, _KEYS)
        unposted: list[str] = []
        holders: dict[str, list[str]] = {}
        while done < len(revoked.names):
            calls, batches = [], {}
            start, done = done, len(revoked.names)
            for at in range(start, done, size):
                batch = batches[request := self._tokens.new()] = revoked.names[at : at + size]
                calls.append((script, [*batch, *log], self._arguments(batch, token, request, flags, rows)))
            for (request, batch), packed in zip(batches.items(), link.run_all(calls), strict=True):
                reply = _decode_reply(packed)
                revoked.note(reply, request, batch)
                if reply.must_post:
                    unposted += batch
                    for holder, keys in reply.holders:
                        holders.setdefault(holder, []).extend(keys)
        if unposted:
            revoked.woken |= self.post(unposted, holders)
        return revoked

    def _arguments(
        self, names: Sequence[str], token: str, request: str, flags: tuple[bool, bool], rows: Rows
    ) -> list[bytes]:
        policies, payloads = {}, [b""] * len(names) if rows else []
        for at, name in enumerate(names if rows else ()):
            if name in rows:
                source, payloads[at] = rows[name]
                policies[at + 1] = source.options
        return [encode((token, self._tokens.channel, request, len(names), *flags, policies)), *payloads]

    def names_of(self, keys: Iterable[str]) -> list[str]:
        start = len(self._link.prefix)
        return [key[start:] for key in keys]

    def post(self, names: Iterable[str], holders: Mapping[str, list[str]]) -> dict[Wakeup, float]:
        """Log slots, and wake their holders. `holders` has the whole keys that each process holds."""
        request, keys = self._tokens.new(), [self._link.prefix + name for name in names]
        options = encode((self._tokens.channel, request, keys, list(holders.items())))
        try:
            return _deadlines(request, _decode_woken(self._link.run(scripts.POST, _KEYS, [options])))
        except RedisAway:
            if not (backups := list(self._backup_slots())):
                raise
        self._link.run_all(
            [
                (scripts.UNLOCK, [name], self._arguments([name], request, request, (False, False), {}))
                for name in backups
            ]
        )
        # Nobody can be woken, so the wait is for any lease that may be live.
        return {Wakeup(request, ""): monotonic() + LEASE_LENGTH} if holders else {}

    def _backup_slots(self) -> Iterator[str]:
        """Yield slots on other shards than the log's, so that a Cluster can do without that shard.

        A writer that can't reach the log empties them all. Each renewal reads the version of one, and takes a
        new version for a gap in the log.
        """
        link = self._link
        if link.topology.sharded:
            home = link.node_for(LOG)
            yield from (name for name in _BACKUP_SLOTS if link.topology.node_for(link.key(name)) is not home)

    @property
    def is_up(self) -> bool:
        return self._link.is_up(LOG)

    def refuse_new_primary(self) -> None:
        """Raise while other processes may still read from the primary that Redis Sentinel has replaced.

        Nothing that is done here reaches them, so a write has to be recorded, and its record has to stay.
        """
        if monotonic() < self._link.node_for(LOG).serves_from:
            raise RedisAway(Reason.NEW_PRIMARY)

    def renew(self, length: float, seen: Position | None) -> tuple[Position, list[Logged] | None]:
        """Set our lease, and return the log's position and what was logged since `seen`.

        That is None if some of those entries are gone.
        """
        link, channel, known = self._link, self._tokens.channel, seen or Position(b"", 0, [])
        numbers = range(known.entry + 1, known.entry + 1 + known.news * (known.news in _FETCHED))
        place = known.epoch.decode(), known.entry, known.time
        options = encode((channel, milliseconds(length), *place, len(numbers)))
        fetch = Request(key := link.key(LOG), ("HMGET", key, "epoch", *numbers)) if numbers else None
        calls: list[Call] = [(scripts.LEASE, _KEYS, [options])]
        if backup := next(filter(link.is_up, self._backup_slots()), ""):
            calls.append((scripts.VERSIONS, [backup], [self._tokens.new()]))
        (epoch, head, time, entries), *backup_versions = link.run_all(calls, then=fetch)
        position = Position(epoch, head, backup_versions, time, head - known.entry)
        if entries is None or backup_versions != known.backup_versions:
            return position, None
        if fetch:
            found = fetch.reply[: position.news + 1] if type(fetch.reply) is list else [None]
            if found[0] != epoch or None in found:  # the log has been cut or replaced since the script ran
                return position, None
            entries = found[1:] + entries
        logged = []
        for source, keys in (_decode_entry(entry[1:]) for entry in entries if entry.startswith(b"+")):
            writer, at, request = source.rsplit("\n", 2) if "\n" in source else (source, "0", "")
            logged.append(Logged(self.names_of(keys), float(at), request, writer == channel))
        return position, logged

    def acknowledge(self, requests: Iterable[tuple[str, str]]) -> None:
        """Tell each (writer, request) that this process has dropped the slots."""
        commands = [
            ("PUBLISH", writer, f"dropped {request} {self._tokens.channel}") for writer, request in requests
        ]
        self._link.pipeline(LOG, commands, repeatable=True)

    def reproach(self, holders: Iterable[str]) -> None:
        """Tell these processes that they let a writer wait until their lease ran out."""
        self._link.pipeline(LOG, [("PUBLISH", holder, "late") for holder in holders], repeatable=True)


def _deadlines(request: str, woken: Sequence[tuple[str, int]]) -> dict[Wakeup, float]:
    return {Wakeup(request, holder): monotonic() + left / 1000 for holder, left in woken}
