"""The clock of every lease, hold and audit. Times that are compared must all come from it.

`time.monotonic()` ticks only every 15.6 ms on Windows before Python 3.13, more than a lease's margin.
`perf_counter()` is just as monotonic, and is precise everywhere.
"""

from time import perf_counter as monotonic

__all__ = ["monotonic"]
