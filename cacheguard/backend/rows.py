"""The one thing that the cache API does to the row cache: `clear()` empties that too."""

from cacheguard.backend.store import TIMEOUT, RedisUnavailable
from cacheguard.core.client.link import ScriptRefused
from cacheguard.core.client.options import TIMEOUTS, Options, own_timeouts
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import runtime_for


def clear_rows(params: Options) -> None:
    """Drop the cached rows in every process, with the cache API's timeout and apart from readers' breaker."""
    runtime = runtime_for(params, dict.fromkeys(TIMEOUTS, TIMEOUT) | own_timeouts(params))
    link = runtime.link
    for shard, breaker in link.open_breakers().items():
        if link.is_fit(shard):
            breaker.close()
    try:
        runtime.clear()
    except RedisAway:
        # A Redis that refuses the scripts serves no rows.
        if not (link.breaker.is_open and link.breaker.error_type is ScriptRefused):
            causes = " ".join(breaker.cause for breaker in link.open_breakers().values())
            raise RedisUnavailable(f"The Redis of cache {link.breaker.alias!r} is away. {causes}") from None
