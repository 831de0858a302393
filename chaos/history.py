"""What the processes of a run saw and did. Times are on the monotonic clock, which they all share."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, Literal, TypeVar

from msgspec import Struct, msgpack


class ItemRow(Struct, frozen=True, array_like=True, tag=0, gc=False):
    id: int
    slug: str
    shelf_id: int
    price: int
    stock: int
    active: bool
    mark: int


class ShelfRow(Struct, frozen=True, array_like=True, tag=1, gc=False):
    id: int
    open: bool
    mark: int


Row = ItemRow | ShelfRow
# A number, some columns as text, or items in order. Under select_related each is followed by its shelf.
Answer = int | str | tuple[Row, ...]


class Read(Struct, array_like=True, gc=False):
    query: int
    began: float
    ended: float
    tier: str
    answer: Answer
    # Whether it was made in a POST, or by a task after a pause. It then began when that did.
    may_write: bool = False
    # For a read through a page: whether its view ran.
    page: Literal["", "run", "reused"] = ""


class Began(Struct, tag=True):
    write: int
    at: float
    # Whether it is made without Django, as by psql.
    is_outside: bool = False


class Ended(Struct, tag=True):
    """A write returned to its caller. One whose process was killed has no end."""

    write: int
    at: float
    outcome: Literal["committed", "no change", "refused"]


class Saving(Struct, tag=True):
    """A write is about to save an item that it has read with no lock."""

    write: int
    pk: int
    read_began: float
    # The columns that it has given values of its own, and how much it has added to the stock.
    assigned: list[str] = []
    added: int = 0


class ValueSet(Struct, tag=True):
    """A write of a plain value has returned."""

    key: str
    number: int
    at: float
    is_outside: bool = False


class ValueRead(Struct, tag=True):
    key: str
    # 0 if there was none.
    number: int
    began: float
    tier: str


# The cause with which all breakers of a process close at once.
KILLED = "killed"


class Breaker(Struct, tag=True):
    process: str
    at: float
    is_open: bool
    cause: str = ""


class Failure(Struct, tag=True):
    process: str
    error: str
    at: float = 0
    is_from_database: bool = False


Event = Began | Ended | Saving | ValueSet | ValueRead | Breaker | Failure


class Commit(Struct):
    """One transaction, as the database journalled it. A deleted item is None."""

    write: int
    items: dict[int, ItemRow | None] = {}
    shelves: dict[int, ShelfRow] = {}


Cause = Literal["redis", "eviction", "outside writes", "database failover"]


class Fault(Struct):
    """A time in which reads may be stale, within the bound."""

    began: float
    ended: float
    cause: Cause = "redis"


T = TypeVar("T")


class Log(Generic[T]):
    """A file of batches, each appended by one system call: a kill can cut only the last one short."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def close(self) -> None:
        os.close(self._descriptor)

    def add(self, batch: Sequence[T]) -> None:
        packed = msgpack.encode(batch)
        os.write(self._descriptor, len(packed).to_bytes(4) + packed)


def _batches(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while (size := int.from_bytes(file.read(4))) and len(packed := file.read(size)) == size:
            yield packed


def reads_in(folder: Path) -> Iterator[Read]:
    decoder = msgpack.Decoder(list[Read])
    for path in sorted(folder.glob("*.reads")):
        for packed in _batches(path):
            yield from decoder.decode(packed)


def events_in(folder: Path) -> list[Event]:
    decoder = msgpack.Decoder(list[Event])
    paths = sorted(folder.glob("*.events"))
    return [event for path in paths for packed in _batches(path) for event in decoder.decode(packed)]
