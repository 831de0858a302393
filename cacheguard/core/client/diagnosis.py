"""Finds out why a Redis can't serve rows, by trying it."""

from contextlib import suppress

from cacheguard.core.client.link import Link
from cacheguard.core.errors import RedisAway


def diagnose(link: Link) -> list[str]:
    """Run the real scripts, past the breaker, and return a sentence for each cause of a failure."""
    trial = link.trial()
    with suppress(RedisAway):
        with trial.guarded():
            trial.topology.discover()
        trial.identify()
        for node in trial.topology.primaries():
            with suppress(RedisAway):
                trial.check(node)
        link.exercise(trial)
    causes = [
        f"Reads {f'that need the shard {shard.address} ' if shard else ''}go to the database. {breaker.cause}"
        for shard, breaker in trial.open_breakers().items()
    ]
    return [*causes, trial.no_identity_cause] if trial.no_identity_cause else causes
