"""What the holder of fill tokens does: load, and store unless a write overtook it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from cacheguard.core.errors import Contended, RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value, Verdict


class Fill:
    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        idents: Sequence[str],
        token: str,
        stamp: Sequence[str],
        sentinel: Callable[[], bytes],
        patience: float | None,
    ) -> None:
        self._runtime = runtime
        self._source = source
        self._token = token
        self._stamp = stamp
        self._sentinel = sentinel
        self._patience = patience
        self._payloads = dict.fromkeys(idents, b"")
        self.values: dict[str, Value] = {}
        self.stored: list[str] = []
        # Whether the loader could not answer for some ident.
        self.refused = False

    def run(self, load: Loader) -> Self:
        idents, policy = list(self._payloads), self._source.policy
        try:
            sentinel = b""
            with suppress(Contended):
                sentinel = self._sentinel()  # like the generations, it must be read before the SELECT
            shed = policy.shed or policy.fallback is not None
            loaded = self._runtime.limits.run(lambda: load(idents, self._stamp), shed, self._patience)
            self._encode(loaded, sentinel)
        finally:
            self._end()
        return self

    def give_up(self) -> None:
        if self._payloads:
            self._end()

    def _encode(self, loaded: Mapping[str, Value | Verdict], sentinel: bytes) -> None:
        for ident in self._payloads:
            value = loaded.get(ident)
            if value is None:
                self._payloads[ident] = sentinel
            elif value is Verdict.UNCACHEABLE:
                self._payloads[ident], self.refused = UNCACHEABLE, True
            elif value is not Verdict.UNSURE:
                self.values[ident] = value
                self._payloads[ident] = self._payload(value)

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
        runtime, source, policy = self._runtime, self._source, self._source.policy
        with suppress(RedisAway):
            self.stored = runtime.slots.store(source, self._payloads, self._token, "".join(self._stamp))
            if source.is_result:
                counted = self.stored
            else:
                counted = [
                    each for each in self.stored if self._payloads[each].startswith((SENTINEL, UNCACHEABLE))
                ]
            if names := [source.stem + ident for ident in counted]:
                if source.is_result:
                    life = policy.expiry + policy.expiry_jitter
                    runtime.slots.enrol("results", names, runtime.project.max_results, life)
                else:
                    life = policy.missing_expiry + policy.missing_jitter
                    runtime.slots.enrol("missing", names, runtime.project.max_missing, life)
        runtime.bell.ring()
