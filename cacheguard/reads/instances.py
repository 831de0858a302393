"""Marks the instances that are made of cached rows, so that a later `save()` knows what they were."""

from django.db.models import Model

from cacheguard.core.slots.source import Value
from cacheguard.reads.executor import Served
from cacheguard.writes import staleness


def mark(instance: Model, row: Value, served: Served) -> None:
    """`row` is the driver's row that the instance, and those that `select_related` gave it, were made of."""
    if served.is_stale:
        for _, each in served.selection.parts_of(instance):
            staleness.mark(each)
