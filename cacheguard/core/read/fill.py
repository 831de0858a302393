"""What the holder of fill tokens does: load, and store unless a write overtook it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.sizes import unshared
from cacheguard.core.read.read_slots import StampedReply, end_of_hold, keep
from cacheguard.core.read.validation import Step
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import Fills, Prefill
from cacheguard.core.slots.source import UNCACHEABLE, CodecError, Loader, Source, Value, Verdict

# The values of one read may take this many bytes in Redis. A larger read goes to the database.
MAX_READ_BYTES = 4 * 1024 * 1024


class _Prefilled(NamedTuple):
    values: dict[str, Value]
    is_checked: bool


class Fill:
    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        answer: StampedReply,
        keys: Sequence[str],
        timeout: float | None = None,
    ) -> None:
        """`answer` is the read that granted the tokens."""
        self._runtime = runtime
        self._audit = audit
        self._answer = answer
        self._timeout = timeout
        self._payloads = dict.fromkeys(keys, b"")
        self._is_open = bool(keys)
        # How many more bytes it may store.
        self._room: float = min(MAX_READ_BYTES, runtime.quotas.budget)
        # For each stored key of each source: its fill token, and until when this process holds it.
        self._stored: dict[tuple[Source, str], tuple[bytes, float]] = {}
        self.source = answer.request.source
        self.keys = keys
        self.values: dict[str, Value] = {}
        self.prefilled: dict[Source, _Prefilled] = {}
        self.count = 0
        # Whether the loader could not answer for some key.
        self.refused = False
        # Whether the caller needs to know what was stored. If not, it doesn't wait for Redis's reply.
        self.is_awaited = True

    def run(self, load: Loader, store_all: bool = False) -> None:
        """Unless `store_all`, a read that is too large stores only enough for the next one to notice."""
        policy = self.source.policy
        if store_all:
            self._room = math.inf
        try:
            shed = policy.shed or policy.fallback is not None
            self._encode(self._runtime.limits.run(lambda: self._load(load), shed, self._timeout))
        except BaseException:
            self._payloads, self.prefilled = dict.fromkeys(self.keys, b""), {}
            raise
        finally:
            self.end()

    def _load(self, load: Loader) -> Mapping[str, Value | Verdict]:
        return load(self.keys, {name: value for name, (value, _) in self._answer.generations.items()})

    def prefill(self, source: Source, values: Mapping[str, Value], is_checked: bool) -> None:
        self.prefilled.setdefault(source, _Prefilled({}, is_checked)).values.update(values)

    def _encode(self, loaded: Mapping[str, Value | Verdict]) -> None:
        for key in self.keys:
            value = loaded.get(key)
            if value is None:
                self._payloads[key] = self._answer.sentinel(key)
            elif value is Verdict.UNCACHEABLE:
                self._payloads[key], self.refused = UNCACHEABLE, True
            elif value is not Verdict.UNSURE:
                self.values[key] = value
                self._payloads[key] = self._payload(self.source, key, value)

    def _payload(self, source: Source, key: str, value: Value) -> bytes:
        if self._room <= 0:
            return b""
        try:
            payload = source.pack(key, value)
        except CodecError as error:
            self._runtime.warn(f"A row of {source.label} is not cached: {error}")
            return UNCACHEABLE
        if len(payload) > source.policy.max_bytes:
            self._runtime.warn(
                f"A row of {source.label} is not cached: it is over {source.policy.max_bytes} bytes."
            )
            return UNCACHEABLE
        self._room -= len(payload)
        return payload

    def _prefills(self) -> list[Prefill]:
        answer, prefills = self._answer, []
        for source, (values, is_checked) in self.prefilled.items():
            is_stamped = answer.generations.keys() >= set(source.generations)
            if is_stamped and (is_checked or answer.reply.position):
                encoded = {key: self._payload(source, key, value) for key, value in values.items()}
                payloads = {key: each for key, each in encoded.items() if each not in (b"", UNCACHEABLE)}
                position = None if is_checked else answer.reply.position
                hold = answer.request.hold if source.policy.local else 0
                prefills.append(Prefill(source, payloads, answer.stamp(source), position, hold))
        return prefills

    def end(self) -> None:
        """Store what was loaded, if anything, and give the tokens up. A second call does nothing."""
        if not self._is_open:
            return
        self._is_open = False
        runtime, answer, source, prefills = self._runtime, self._answer, self.source, self._prefills()
        runtime.receipts.collect()
        own = source, self._payloads, answer.token, answer.stamp(source), answer.request.hold
        asked = monotonic()
        with suppress(RedisAway):
            if self.is_awaited or prefills or runtime.link.sharded:
                *prefilled, stored = runtime.slots.store(*own, prefills)
                self.count = len(stored)
                self._keep(source, self.values, stored, asked)
                for prefill, stored in zip(prefills, prefilled, strict=True):
                    self._keep(prefill.source, self.prefilled[prefill.source].values, stored, asked)
            else:
                self._keep_later(runtime.slots.start_store(*own), asked)
        runtime.fill_notifier.ring()

    def _keep_later(self, receive: Callable[[], list[Fills]], asked: float) -> None:
        # By then the caller may have changed its own.
        values = {key: unshared(value) for key, value in self.values.items()}

        def keep_stored() -> None:
            with suppress(RedisAway):
                self._keep(self.source, values, receive()[-1], asked)

        self._runtime.receipts.waiting.append(((self.source, *self.keys), keep_stored))
        self._runtime.watchdog.start()

    def _keep(self, source: Source, values: Mapping[str, Value], stored: Fills, asked: float) -> None:
        answer = self._answer
        held_until = answer.held_until(source.generations)
        for key, (fill, length) in stored.items():
            expires = min(end_of_hold(asked, length), held_until)
            self._stored[source, key] = (fill, expires)
            if expires:
                slots, value = (source.slot(key), *source.generations), unshared(values[key])
                held = (fill, slots, expires, answer)
                keep(self._runtime, self._audit, source, key, value, *held, created=asked)

    def step(self, source: Source, keys: Sequence[str]) -> Step:
        """Describe keys that were loaded or prefilled. One that was not stored can never be confirmed."""
        stored = [self._stored.get((source, key), (b"", 0.0)) for key in keys]
        return Step(
            source,
            {key: fill for key, (fill, _) in zip(keys, stored, strict=True)},
            [*(source.slot(key) for key in keys), *source.generations],
            min(expires for _, expires in stored),
            self._answer.version,
        )
