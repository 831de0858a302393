"""What the holder of fill tokens does: load, and store unless a write overtook it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Contended, RedisAway
from cacheguard.core.read.read_slots import Answer, sentinel_now
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value, Verdict


class Fill:
    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        source: Source,
        keys: Sequence[str],
        answer: Answer,
        timeout: float | None = None,
    ) -> None:
        """`answer` is the read that granted the tokens."""
        self._runtime = runtime
        self._audit = audit
        self._source = source
        self._token = answer.token
        self._stamp = answer.stamp
        self._patience = timeout
        self._payloads = dict.fromkeys(keys, b"")
        self.values: dict[str, Value] = {}
        self.stored: list[str] = []
        # Whether the loader could not answer for some key.
        self.refused = False

    def run(self, load: Loader) -> Self:
        keys, policy = list(self._payloads), self._source.policy
        try:
            sentinel = b""
            with suppress(Contended):
                # Like the generations, it must be read before the SELECT.
                sentinel = sentinel_now(self._runtime, self._audit, self._source)
            shed = policy.shed or policy.fallback is not None
            loaded = self._runtime.limits.run(lambda: load(keys, self._stamp), shed, self._patience)
            self._encode(loaded, sentinel)
        finally:
            self._end()
        return self

    def give_up(self) -> None:
        if self._payloads:
            self._end()

    def _encode(self, loaded: Mapping[str, Value | Verdict], sentinel: bytes) -> None:
        for key in self._payloads:
            value = loaded.get(key)
            if value is None:
                self._payloads[key] = sentinel
            elif value is Verdict.UNCACHEABLE:
                self._payloads[key], self.refused = UNCACHEABLE, True
            elif value is not Verdict.UNSURE:
                self.values[key] = value
                self._payloads[key] = self._payload(value)

    def _payload(self, value: Value) -> bytes:
        source = self._source
        try:
            payload = source.encode(value)
        except CodecError as error:
            self._runtime.warn(f"A row of {source.label} is not cached: {error}")
            return UNCACHEABLE
        if len(payload) > source.policy.max_bytes:
            self._runtime.warn(
                f"A row of {source.label} is not cached: it is over {source.policy.max_bytes} bytes."
            )
            return UNCACHEABLE
        return payload

    def _end(self) -> None:
        with suppress(RedisAway):
            stamp = "".join(self._stamp)
            self.stored = self._runtime.slots.store(self._source, self._payloads, self._token, stamp)
            self._enrol()
        self._runtime.fill_notifier.ring()

    def _enrol(self) -> None:
        """Count against a quota whatever a stranger's requests could add without end."""
        slots, project = self._runtime.slots, self._runtime.project
        source, policy = self._source, self._source.policy
        names = [
            source.prefix + key
            for key in self.stored
            if source.is_result or self._payloads[key].startswith((SENTINEL, UNCACHEABLE))
        ]
        if names and source.is_result:
            slots.enrol("results", names, project.max_results, policy.expiry + policy.expiry_jitter)
        elif names:
            # Reads keep a sentinel alive, but only until its refresh, which enrols it again.
            life = policy.refresh_after + policy.missing_expiry + policy.missing_jitter
            slots.enrol("missing", names, project.max_missing, life)
