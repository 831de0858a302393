"""Connections to Redis: which server holds a key, and the breaker in front of it."""
