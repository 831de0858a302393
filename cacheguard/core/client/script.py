"""A Lua script, and the name under which Redis caches it."""

import hashlib


class Script:
    def __init__(self, source: bytes, serves: bool = False) -> None:
        """`serves` marks a script that hands out values or fill tokens, which a new primary must not do."""
        self.source = source
        self.sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        self.serves = serves
