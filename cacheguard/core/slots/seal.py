"""Encrypts what is stored in Redis, under keys that are derived from `SECRET_KEY`.

The cipher is AES-SIV (RFC 5297). It needs no nonce, so no number of writes wears a key out, and equal input
gives equal output: Redis can tell that a slot has a row already, and can add up the reads of a sealed key.
"""

import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.crypto import salted_hmac

from cacheguard.core.errors import CodecError

# The scripts know a value by a first byte above 127.
_MARK = b"\xc1"
# A concealed key is padded to a multiple of this many bytes, which hides its exact length.
_BLOCK = 16
# A project without a SECRET_KEY shares no value between its processes.
_OWN_SECRET = secrets.token_hex(32)


class Seal:
    def __init__(self, secret: str | bytes) -> None:
        def derive(purpose: str) -> bytes:
            return salted_hmac("cacheguard.seal", purpose, secret, algorithm="sha512").digest()

        self._cipher = AESSIV(derive("cipher"))
        self._hasher = blake2b(key=derive("digest"), digest_size=16)

    def encrypt(self, data: bytes, place: str) -> bytes:
        """Return bytes that `decrypt` accepts only for the same `place`."""
        return _MARK + self._cipher.encrypt(data, [place.encode()])

    def decrypt(self, sealed: bytes, place: str) -> bytes:
        """Raise `CodecError` for bytes that were altered, moved, or sealed under another secret."""
        try:
            return self._cipher.decrypt(sealed[1:], [place.encode()])
        except (InvalidTag, ValueError):
            raise CodecError from None

    def digest(self, text: str) -> str:
        """Return a name for the text. Without the secret, nobody can check a guess against it."""
        hasher = self._hasher.copy()
        hasher.update(text.encode())
        return hasher.hexdigest()

    def conceal(self, key: str) -> str:
        """Return a row's key as text that `reveal` turns back. A key never has a NUL in it."""
        data = key.encode()
        return urlsafe_b64encode(self.encrypt(data + bytes(_BLOCK - len(data) % _BLOCK), "key")).decode()

    def reveal(self, concealed: str) -> str | None:
        with suppress(ValueError):
            return self.decrypt(urlsafe_b64decode(concealed), "key").rstrip(b"\0").decode()
        return None


_seal_of = lru_cache(16)(Seal)


def project_seal() -> Seal:
    try:
        return _seal_of(settings.SECRET_KEY)
    except ImproperlyConfigured:
        return _seal_of(_OWN_SECRET)


def former_seals() -> list[Seal]:
    return list(map(_seal_of, settings.SECRET_KEY_FALLBACKS))


def public_digest(key: str) -> str:
    """Return a name for a key that every writer arrives at, whatever its SECRET_KEY is."""
    return blake2b(key.encode(), digest_size=16, person=b"cacheguard").hexdigest()
