"""The cache API's Lua scripts. They are short, so they are sent whole, and they run on Redis 6."""

from importlib.resources import files

ADD, SWAP, KEEP, RENEW = (
    (files("cacheguard.backend") / "lua" / f"{name}.lua").read_text()
    for name in ("add", "swap", "keep", "renew")
)
