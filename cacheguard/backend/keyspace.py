"""Which keys belong to an alias, and where the bookkeeping for a key is kept."""

import fnmatch
import re
from collections.abc import Callable
from functools import cache
from glob import escape as glob_literal
from itertools import count, takewhile
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from redis.crc import key_slot

from cacheguard.core.client.transport import Transport, glob_escape

FILL_PREFIX = "fill:"
# Every lock's id starts so. That is how `clear()` tells a lock from a value.
LOCK_MARK = "cacheguard-lock:"

_TAG_TAILS = {key_slot(b"%02x" % number): b"%02x" % number for number in range(256)}
_SAMPLE_KEYS = ("a", "B2", "c3c", "4d", "eee5e", "Ff")
_SAMPLE_VERSION = 987654321


@cache
def hash_tag(hash_slot: int) -> str:
    """Return some text that hashes to the slot. A key can't be its own tag, as it may have braces in it.

    The hash is a CRC, so that of head and tail together is the XOR of theirs: a few dozen tries find a pair.
    """
    heads = (b"%x" % number for number in count())
    pairs = ((head, _TAG_TAILS.get(hash_slot ^ key_slot(head + bytes(2)))) for head in heads)
    return next(head + tail for head, tail in pairs if tail).decode()


def companion(link: Transport, prefix: str, key: str) -> str:
    """Return a name under the link's prefix that one script can use together with `key`."""
    if not link.sharded:
        return prefix + key
    hash_slot = key_slot(key.encode())
    name = f"{prefix}{{{hash_tag(hash_slot)}}}{key}"
    if "{" in link.prefix and key_slot(link.key(name)) != hash_slot:
        raise ImproperlyConfigured(
            "On a Redis Cluster, a brace in KEY_PREFIX must be part of a hash tag that every key starts with."
        )
    return name


def companion_pattern(link: Transport, prefix: str, pattern: str) -> str:
    """Return a pattern for the companions of the keys that match `pattern`."""
    return glob_escape(link.prefix + prefix) + ("{*}" if link.sharded else "") + pattern


class Keyspace(NamedTuple):
    """A glob can't say "a number", so `pattern` finds the candidates and `shape` decides."""

    pattern: str
    shape: re.Pattern[bytes]


def keyspace_matching(pattern: str) -> Keyspace:
    """Return the keys that match one of Redis's globs, which escape and negate otherwise than Python's."""
    glob = re.sub(r"\\(.)|\[\^", lambda found: glob_literal(found[1]) if found[1] else "[!", pattern)
    return Keyspace(pattern, re.compile(fnmatch.translate(glob).encode()))


def _common_start(texts: list[str]) -> str:
    columns = map(set, zip(*texts, strict=False))
    return "".join(chars.pop() for chars in takewhile(lambda chars: len(chars) == 1, columns))


def keyspace_of(make_key: Callable[[str, int], str], version: int) -> Keyspace:
    """Find what all of an alias's keys start and end with, in any version, by trying its key function."""
    sample = _SAMPLE_VERSION if str(_SAMPLE_VERSION) in make_key("a", _SAMPLE_VERSION) else version
    keys = [make_key(key, sample) for key in _SAMPLE_KEYS]
    head, tail = _common_start(keys), _common_start([key[::-1] for key in keys])[::-1]
    if not head + tail:
        raise ImproperlyConfigured(
            "clear() can't tell this cache's keys from others, because its KEY_FUNCTION adds nothing fixed "
            'to them. Have it add KEY_PREFIX, or call delete_pattern("*") to delete every key.'
        )
    pattern = f"{glob_escape(head)}*{glob_escape(tail)}".replace(str(_SAMPLE_VERSION), "*")
    any_version = rf"(?:-?\d+|{re.escape(str(version))})"
    shape = f"{re.escape(head)}.*{re.escape(tail)}".replace(str(_SAMPLE_VERSION), any_version)
    return Keyspace(pattern, re.compile(shape.encode(), re.DOTALL))
