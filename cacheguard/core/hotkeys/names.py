"""How a row is named in the fleet's ranking and among its pins. Its key is sealed there."""

from cacheguard.core.slots.seal import former_seals, project_seal

# Starts a name with a sealed key. Earlier releases take it for an unknown database, and pass over it.
_SEALED = "~"


def encode_row(model: str, key: str) -> str:
    """`model` is a `Source.fleet_name`: the database's alias and the model's label, on two lines."""
    return f"{_SEALED}{model}\n{project_seal().conceal(key)}"


def decode_row(name: str) -> tuple[str, str, str] | None:
    """Return the row's database, model and key, or None if an unknown SECRET_KEY sealed it."""
    database, model, key = name.removeprefix(_SEALED).split("\n", 2)
    if not name.startswith(_SEALED):
        return database, model, key
    for seal in (project_seal(), *former_seals()):
        if (revealed := seal.reveal(key)) is not None:
            return database, model, revealed
    return None
