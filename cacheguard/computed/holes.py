"""The parts of output that are each visitor's own: CSRF tokens and the CSP nonce."""

import secrets
import string
from collections.abc import Iterator, Mapping
from operator import add, sub
from typing import Any

# Django's format: a token is a random mask, followed by the secret with the mask added to it.
_ALPHABET = (string.ascii_letters + string.digits).encode()
SECRET_LENGTH = 32
_BASE = len(_ALPHABET)
_TO_NUMBERS = bytes.maketrans(_ALPHABET, bytes(range(_BASE)))
_TO_LETTERS = bytes(_ALPHABET[number % _BASE] for number in range(256))
# Random bytes that would make some letters likelier than others.
_UNEVEN = bytes(range(256 // _BASE * _BASE, 256))
_LETTERS_AS_ONES = bytes(number in _ALPHABET for number in range(256))


def is_secret(text: str) -> bool:
    return len(text) == SECRET_LENGTH and text.isascii() and text.isalnum()


def new_secret() -> bytes:
    """As Django's, with one call of the system in place of 32."""
    letters = b""
    while len(letters) < SECRET_LENGTH:
        letters += secrets.token_bytes(2 * SECRET_LENGTH).translate(_TO_LETTERS, _UNEVEN)
    return letters[:SECRET_LENGTH]


def token_for(secret: bytes, mask: bytes = b"") -> bytes:
    mask = mask or new_secret()
    sums = bytes(map(add, secret.translate(_TO_NUMBERS), mask.translate(_TO_NUMBERS)))
    return mask + sums.translate(_TO_LETTERS)


def secret_in(token: str) -> bytes:
    """Return nothing for a text that is no token."""
    mask, masked = token[:SECRET_LENGTH], token[SECRET_LENGTH:]
    if not (is_secret(mask) and is_secret(masked)):
        return b""
    numbers = map(sub, masked.encode().translate(_TO_NUMBERS), mask.encode().translate(_TO_NUMBERS))
    return bytes(number % _BASE for number in numbers).translate(_TO_LETTERS)


def tokens_in(content: bytes, secret: bytes) -> Iterator[bytes]:
    """Yield the tokens of this secret. One that is missed differs in the next run, so nothing is kept."""
    letters, start = content.translate(_LETTERS_AS_ONES), 0
    wanted = b"\1" * 2 * SECRET_LENGTH
    while len(secret) == SECRET_LENGTH and (start := letters.find(wanted, start)) >= 0:
        found = content[start : (start := start + len(wanted))]
        if found == token_for(secret, found[:SECRET_LENGTH]):
            yield found


def cut(text: Any, fillings: Mapping[Any, str]) -> tuple[Any, ...]:
    """Return the pieces of a str or of bytes, with a hole's name between each two.

    `fillings` has each text to cut out, and the name of the hole that it leaves.
    """
    parts = [text]
    for filling, name in fillings.items():
        before, parts = parts, []
        for piece, following in zip(before[::2], [*before[1::2], ""], strict=True):
            for each in piece.split(filling):
                parts += [each, name]
            parts[-1] = following
        parts.pop()
    return tuple(parts)


def fill(parts: tuple[Any, ...], values: Mapping[str, Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    filled = list(parts)
    filled[1::2] = [values[name] for name in parts[1::2]]
    return parts[0][:0].join(filled)
