"""The slot protocol: the Lua scripts, and the Python calls that run them."""
