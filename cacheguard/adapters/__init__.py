"""Reads Django's query objects, and returns plain values."""
