"""Signals for operators. They are sent with `sender=None`, and a receiver's error is only logged."""

from django.dispatch import Signal

breaker_opened = Signal()  # alias, cause
breaker_closed = Signal()  # alias
row_turned_hot = Signal()  # row: a HotRow
degraded = Signal()  # model, reason
counted = Signal()  # counts: {(model label, event): how many since the last signal}
