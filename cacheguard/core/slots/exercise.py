"""Runs the real scripts on scratch keys, to find out whether a server can run them."""

from msgspec.msgpack import encode

from cacheguard.conf import Policy, Project
from cacheguard.core.client.link import Link
from cacheguard.core.slots import scripts
from cacheguard.core.slots.commands import SlotRead, Slots
from cacheguard.core.slots.log import InvalidationLog
from cacheguard.core.slots.quotas import Quotas
from cacheguard.core.slots.source import Source
from cacheguard.core.slots.tokens import Tokens
from cacheguard.core.threads import Workers

# What it leaves in Redis is gone after about this many seconds.
_POLICY = Policy(expiry=1, expiry_jitter=0, missing_expiry=1, missing_jitter=0)
_PULSE_KEYS = 16


def exercise(link: Link) -> None:
    """Fill, read and write one slot, renew a lease and send a pulse. Raises `RedisAway` on a failure."""
    tokens = Tokens(link.prefix)
    token = tokens.new()
    log = InvalidationLog(link, tokens)
    slots = Slots(link, tokens, Quotas(link, Project(), Workers(), lambda names: None))
    name = f"probe:{token}"
    source = Source(name, "", _POLICY, encode, lambda payload: (), generations=(f"{name}:generation",))
    slots.read([SlotRead(source, [""], "fill", hold=1)], token)
    slots.store(source, {"": encode(())}, token, (), hold=1)
    log.lock([name], token)
    log.unlock([name], token, True, {})
    log.renew(-1, None)
    fleet = [f"{{{name}}}:{number}" for number in range(_PULSE_KEYS)]
    link.run(scripts.PULSE, fleet, [encode((tokens.channel, [], 0, 0, [], [], 0, False))])
    link.pipeline(fleet[0], [("DEL", link.key(fleet[0]))])
