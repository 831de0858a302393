"""Models, querysets and connections, in terms of the core's slots."""
