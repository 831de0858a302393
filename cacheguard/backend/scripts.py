"""The cache API's Lua scripts. They run on Redis 6."""

from importlib.resources import files

from cacheguard.core.client.script import Script

_FOLDER = files("cacheguard.backend") / "lua"

# These are short and seldom run, so they are sent whole.
ADD, SWAP, KEEP, RENEW = ((_FOLDER / f"{name}.lua").read_text() for name in ("add", "swap", "keep", "renew"))
HOLD = Script((_FOLDER / "hold.lua").read_bytes())
