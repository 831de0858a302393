"""Redis's replies to the stores that no caller waited for.

A caller that has loaded one row needs nothing more from Redis, so it sends the store and goes on. The reply
says only whether this process may keep the row in memory. It is read before the next read that could use that
row, before the next store, or by the watchdog.
"""

from collections import deque
from collections.abc import Callable, Hashable


class Receipts:
    def __init__(self) -> None:
        # For each row, the function that reads its reply.
        self.waiting: deque[tuple[Hashable, Callable[[], None]]] = deque()

    def is_waiting_for(self, row: Hashable) -> bool:
        return any(row == other for other, _ in self.waiting.copy())

    def collect(self) -> None:
        """Read the replies that are outstanding now. Any thread may call this."""
        for _ in range(len(self.waiting)):
            try:
                _, read = self.waiting.popleft()
            except IndexError:
                return
            read()
