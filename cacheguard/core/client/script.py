"""A Lua script, and the name under which Redis caches it."""

import hashlib


class Script:
    def __init__(self, source: bytes, serves: bool = False, repeatable: bool = False) -> None:
        """`serves` marks a script that hands out values or fill tokens, which a new primary must not do.

        A `repeatable` one may be sent again when its connection breaks, although it may have run.
        """
        self.repeatable = repeatable
        self.source = source
        self.sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        self.serves = serves
