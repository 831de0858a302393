"""The value in a result's slot: its rows, when they hold, and the query that `verify` can run again."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack

from cacheguard.core.slots.source import CodecError, Value
from cacheguard.reads.assembly import picker
from cacheguard.schema import codec
from cacheguard.schema.parameters import pack_parameters, unpack_parameters


class StoredResult(NamedTuple):
    # The kept columns of each row.
    rows: list[Value]
    # Of the values that the rows were chosen and ordered by. Rows that have others are not returned.
    digest: object
    intervals: Value


class Layout(NamedTuple):
    # The positions in the query's rows of the columns that are kept, and of those in the digest.
    kept: Sequence[int]
    tested: Sequence[int]

    def digest(self, rows: Sequence[Value]) -> bytes:
        values = [row[position] for position in self.tested for row in rows]
        return hashlib.blake2b(msgpack.encode(values, enc_hook=str), digest_size=8).digest()

    def pack(
        self,
        rows: Sequence[Value],
        intervals: Value,
        sql: str,
        params: Sequence[object],
        generations: Sequence[str],
    ) -> Value:
        query = StoredQuery(sql, params, generations, self).pack()
        return (
            query,
            self.digest(rows),
            len(intervals),
            *intervals,
            *(row[at] for row in rows for at in self.kept),
        )

    def unpack(self, value: Value) -> StoredResult | None:
        """Return None for a value of another shape."""
        if len(value) < 3 or type(count := value[2]) is not int or (len(value) - 3 - count) % len(self.kept):
            return None
        columns = [iter(value[3 + count :])] * len(self.kept)
        return StoredResult(list(zip(*columns, strict=True)), value[1], value[3 : 3 + count])


class StoredQuery(NamedTuple):
    """It is sealed with the rest of the value, so writing to Redis doesn't let anyone run SQL."""

    sql: str
    params: Sequence[object]
    generations: Sequence[str]
    layout: Layout

    def pack(self) -> bytes:
        """Return nothing for a query that can't be kept."""
        try:
            parts = (self.sql, pack_parameters(self.params), self.generations, self.layout)
            return zlib.compress(msgpack.encode(parts), 1)
        except (CodecError, UnicodeError):
            return b""

    @classmethod
    def of(cls, value: Value) -> "StoredQuery | None":
        """Return the query of a result's value, or None if it was not kept."""
        if not (value and isinstance(body := value[0], bytes) and body):
            return None
        sql, params, generations, layout = msgpack.decode(zlib.decompress(body))
        return cls(sql, unpack_parameters(params), generations, Layout(*layout))

    def difference(self, value: Value, rows: Sequence[Value]) -> str:
        """Return how the result's value differs from the rows that its query gives now, if it does."""
        stored, keep = self.layout.unpack(value), picker(self.layout.kept)
        # As bytes, which tell 1.0 from 1.00. Ties may come in any order.
        cached, fresh = (
            [codec.encode(row) for row in (stored.rows if stored else ())],
            [codec.encode(keep(r)) for r in rows],
        )
        if stored is None or Counter(cached) != Counter(fresh):
            counts = f": {len(cached)} are cached, and the database gives {len(fresh)}"
            return "has other rows" + counts * (len(cached) != len(fresh))
        by_kept = dict(zip(fresh, rows, strict=True))
        is_same = stored.digest == self.layout.digest([by_kept[each] for each in cached])
        return "" if is_same else "differs in a column that it filters or orders by"
