"""Marks the instances that are made of cached rows, so that a later `save()` knows what they were."""

from functools import lru_cache

from django.db.models import Model

from cacheguard.adapters.selection import Selection
from cacheguard.core.slots.source import Value
from cacheguard.reads.executor import Served
from cacheguard.writes import staleness


def mark(instance: Model, row: Value, served: Served) -> None:
    """`row` is the driver's row that the instance, and those that `select_related` gave it, were made of."""
    if served.is_stale:
        for _, each in served.selection.parts_of(instance):
            staleness.mark(each)
    elif served.stamp is not None:
        columns = _columns_of(served.selection)
        if len(columns) == 1:
            staleness.note_served(instance, columns[0], row, served.stamp)
        else:
            for number, each in served.selection.parts_of(instance):
                staleness.note_served(each, columns[number], row, served.stamp)


@lru_cache(4096)
def _columns_of(selection: Selection) -> list[staleness.Columns]:
    return [staleness.Columns(part.fields) for part in selection.parts]
