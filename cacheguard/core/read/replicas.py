"""Rows under `max_stale`, read from a Redis replica whose lag is known."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.msgpack import encode

from cacheguard.core.audit import Audit
from cacheguard.core.client.link import FAULTS
from cacheguard.core.clock import monotonic
from cacheguard.core.rng import choice
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.scripts import GLANCE
from cacheguard.core.slots.source import CodecError, Source, Value

# Audits date a replica, and come three times a second. Under a smaller max_stale it would seldom do.
LEAST_STALE = 1.0
# How long a replica is left alone after it failed, and after it lagged too far.
REST_AFTER_FAULT, REST_AFTER_LAG = 30.0, 1.0


def read_replica(
    runtime: Runtime, audit: Audit, source: Source, keys: Sequence[str]
) -> tuple[dict[str, Value], float]:
    """The rows that a replica can give, and a time since which each of them has been current."""
    link, now, max_stale = runtime.link, monotonic(), source.policy.max_stale
    ready = [node for node in link.topology.replicas if node.serves_from < now]
    if not ready or max_stale < LEAST_STALE or now >= audit.trusted_until:
        return {}, now
    node, audit.used = choice(ready), now
    names = [runtime.fleet, *source.generations, *(source.slot(key) for key in keys)]
    options = (link.topology.primaries()[0].identity, audit.name, source.variant, len(source.generations))
    try:
        audited, *payloads = link.call(
            node, GLANCE, [link.prefix + name for name in names], [encode(options)]
        )
    except FAULTS as error:
        node.serves_from = monotonic() + REST_AFTER_FAULT
        runtime.warn(f"A Redis replica failed ({type(error).__name__}), so the primary answers.", every=600)
        return {}, now
    as_of = runtime.pulse.no_later_than(audited)
    if not now - max_stale < as_of <= monotonic():
        node.serves_from = now + REST_AFTER_LAG
        return {}, now
    rows = {}
    for key, payload in zip(keys, payloads, strict=True):
        with suppress(CodecError):
            rows[key] = source.unpack(key, payload or b"")
    return rows, as_of if rows else now
