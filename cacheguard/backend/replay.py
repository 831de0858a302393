"""What must be deleted when Redis returns, because a write or a delete failed without raising."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from cacheguard.backend.keyspace import Keyspace

MAX_KEYS = 20_000
MAX_KEYSPACES = 100


class ReplayQueue:
    """An entry stays until its delete has succeeded, and a failure noted meanwhile keeps it for another."""

    def __init__(
        self,
        delete_keys: Callable[[Sequence[bytes]], Iterable[bytes]],
        delete_keyspace: Callable[[Keyspace], None],
    ) -> None:
        """`delete_keys` returns those that it deleted. `delete_keyspace` raises unless it deleted all."""
        self._delete_keys = delete_keys
        self._delete_keyspace = delete_keyspace
        # Each entry has the number of the latest failure that it stands for.
        self._entries: dict[bytes | Keyspace, int] = {}
        self._keyspaces: frozenset[Keyspace] = frozenset()
        self._failures = count()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: bytes | Keyspace, force: bool = False) -> bool:
        """Queue a key or a keyspace, and say whether there was room. `force` is for one of a fixed few."""
        with self._lock:
            keyspaces = len(self._keyspaces)
            room = (
                MAX_KEYSPACES - keyspaces if isinstance(entry, Keyspace) else MAX_KEYS + keyspaces - len(self)
            )
            if room <= 0 and not force and entry not in self._entries:
                return False
            self._entries[entry] = next(self._failures)
            if isinstance(entry, Keyspace):
                self._keyspaces |= {entry}
            return True

    def replay_for(self, keys: Sequence[bytes]) -> bool:
        """Replay what concerns these keys, before a command uses them. Say whether none of it is left."""
        keyspaces = [each for each in self._keyspaces if any(map(each.shape.fullmatch, keys))]
        return self._replay([*keys, *keyspaces])

    def replay_all(self) -> bool:
        with self._lock:
            entries = list(self._entries)
        return self._replay(entries)

    def _replay(self, entries: Iterable[bytes | Keyspace]) -> bool:
        with self._lock:
            due = {entry: self._entries[entry] for entry in entries if entry in self._entries}
        for key in self._delete_keys([entry for entry in due if isinstance(entry, bytes)]):
            self._remove(key, due.pop(key))
        for keyspace in [entry for entry in due if isinstance(entry, Keyspace)]:
            self._delete_keyspace(keyspace)
            self._remove(keyspace, due.pop(keyspace))
        return not due

    def _remove(self, entry: bytes | Keyspace, failure: int) -> None:
        with self._lock:
            if self._entries.get(entry) == failure:
                del self._entries[entry]
                self._keyspaces -= {entry}
