"""The Lua scripts. Each is `lua/shared.lua`, the other files of functions that it needs, and its own file."""

from importlib.resources import files

from cacheguard.core.client.script import Script

# One script handles at most this many slots, so that it holds Redis for a few milliseconds only.
BATCH = 200


def _script(*parts: str, serves: bool = False) -> Script:
    folder = files("cacheguard.core.slots") / "lua"
    return Script(b"".join((folder / f"{part}.lua").read_bytes() for part in ("shared", *parts)), serves)


READ = _script("slot", "values", "log", "read", serves=True)
GLANCE = _script("slot", "glance")
STORE = _script("slot", "values", "store")
LOCK = _script("slot", "log", "writes", "lock")
UNLOCK = _script("slot", "values", "log", "writes", "unlock")
EXTEND = _script("slot", "extend")
DISOWN = _script("slot", "disown")
LATE = _script("log", "late")
WRITTEN = _script("slot", "written")
POST = _script("log", "post")
LEASE = _script("log", "lease", serves=True)
ENROL = _script("enrol")
EVICT = _script("slot", "evict")
VERSIONS = _script("slot", "versions")
PULSE = _script("pulse")
