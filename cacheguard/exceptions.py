class Unavailable(Exception):
    """A model's policy refused a read, to spare the database or because it is down."""


class StaleInstanceError(Exception):
    """A save() would write back values that came from a fallback or from `max_stale`."""
