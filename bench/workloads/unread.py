"""Inserts into a table that nobody reads."""

from time import perf_counter, process_time

from bench.counting import BACKGROUND, REDIS, round_trips
from bench.models import Event


def insert_for(seconds: float) -> dict[str, float]:
    """Return what one insert costs. The CPU is that of the whole process, with its other threads."""
    inserts = 0
    with round_trips() as counts:
        cpu, end = process_time(), perf_counter() + seconds
        while perf_counter() < end:
            Event.objects.create(text="Somebody logged in.")
            inserts += 1
        cpu = process_time() - cpu
    return {
        "CPU, µs": 1e6 * cpu / inserts,
        "Redis calls that it waits for": counts[REDIS] / inserts,
        "Redis calls in the background": counts[BACKGROUND + REDIS] / inserts,
    }
