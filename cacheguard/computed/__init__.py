"""Reuses pages, fragments and functions' results for as long as all that they read gives the same answers."""
