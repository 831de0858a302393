"""Puts a query's rows together from its models' rows, which are kept in their own slots."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter

from cacheguard.adapters.selection import Part, Selection
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.reads.routing import related_model
from cacheguard.reads.rows import CachedModel
from cacheguard.schema.types import Field


def picker(positions: Sequence[int]) -> Callable[[Value], Value]:
    """Return a function that takes these columns of a row."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Assembly:
    def __init__(self, root: CachedModel, selection: Selection) -> None:
        self.parts = selection.parts
        self.models = [root.with_only(self.parts[0].fields.values())]
        self.models += [
            related_model(root, part.model).with_only(part.fields.values()) for part in self.parts[1:]
        ]
        self.tables = list(dict.fromkeys(table for cached in self.models for table in cached.tables))
        # Where each selected column is among the models' rows, laid end to end.
        starts = list(accumulate((len(cached.fields) for cached in self.models), initial=0))
        places: dict[int, int] = {}
        for part, cached, start in zip(self.parts, self.models, starts, strict=False):
            offsets = {id(field): offset for offset, field in enumerate(cached.fields)}
            for position, field in part.fields.items():
                places.setdefault(
                    position, start + offsets[id(field)]
                )  # a child borrows its parent's columns
        # The positions of the columns that belong to no model, such as annotations. They follow the rows.
        self.extras = [position for position in range(selection.width) if position not in places]
        places.update((position, starts[-1] + number) for number, position in enumerate(self.extras))
        order = [places[position] for position in range(selection.width)]
        self._pick = None if order == list(range(starts[-1] + len(self.extras))) else picker(order)

    def join(self, columns: Sequence[list[Value]]) -> list[Value]:
        """Return the query's rows, from a list of rows for each model and then one of the extra columns."""
        rows = columns[0] if len(columns) == 1 else [sum(each, ()) for each in zip(*columns, strict=True)]
        return rows if self._pick is None else list(map(self._pick, rows))

    def key_positions(self, number: int) -> list[int]:
        """Return where the query's rows hold the primary key of one of the models."""
        return _positions(self.parts[number], self.models[number].model._meta.pk_fields)

    @cached_property
    def _pickers(self) -> list[Callable[[Value], Value] | None]:
        """For each model, what takes its row out of the query's. None if the query lacks a part of it."""
        found = [
            _positions(part, cached.fields) for part, cached in zip(self.parts, self.models, strict=True)
        ]
        return [
            picker(positions) if len(positions) == len(cached.fields) else None
            for positions, cached in zip(found, self.models, strict=True)
        ]

    def prefill(self, reading: ReadThrough, rows: Sequence[Value]) -> None:
        """Have the rows stored, which the query has just read."""
        for cached, pick in zip(self.models, self._pickers, strict=True):
            if pick:
                cached.primary.prefill(reading, map(pick, rows), even_if_held=False)


def _positions(part: Part, fields: Iterable[Field]) -> list[int]:
    selected = {id(field): position for position, field in part.fields.items()}
    return [selected[id(field)] for field in fields if id(field) in selected]
