"""The Lua scripts. Each is its own file after `lua/shared.lua`."""

import hashlib
from importlib.resources import files


class Script:
    def __init__(self, name: str) -> None:
        folder = files("cacheguard.core.slots") / "lua"
        self.source = (folder / "shared.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


READ = Script("read")
GLANCE = Script("glance")
STORE = Script("store")
LOCK = Script("lock")
UNLOCK = Script("unlock")
LEASES = Script("leases")
GIVE_BACK = Script("give_back")
ENROL = Script("enrol")
EVICT = Script("evict")
PULSE = Script("pulse")
VERSIONS = Script("versions")
PROBE = Script("probe")
