class Unavailable(Exception):
    """A model's policy refused a read, to spare the database or because it is down."""


class StaleInstanceError(Exception):
    """A save would write back values that were out of date when the cache served them."""


def refusal_of(kind: type[Exception], label: str, reason: str) -> Exception:
    """The exception that a policy names, marked so that the middleware knows it whatever its class."""
    error = kind(f"{label} is unavailable: {reason}.")
    vars(error)["cacheguard_refusal"] = True
    return error


def is_refusal(error: Exception) -> bool:
    return isinstance(error, Unavailable) or "cacheguard_refusal" in vars(error)
