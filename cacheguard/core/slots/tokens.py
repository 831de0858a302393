import itertools
import secrets


class Tokens:
    """Names this process in Redis, and gives out tokens that no other call or process has."""

    def __init__(self, prefix: str) -> None:
        # lock.lua counts on these being 12 characters.
        self._process = secrets.token_urlsafe(9)
        self._serial = itertools.count(1)
        # Other processes publish to this channel, and slots list their holders by it.
        self.channel = f"{prefix}to:{self._process}"

    def new(self) -> str:
        return f"{self._process}{next(self._serial):x}"
