"""Remembers what sequences of queryset calls have built, so that a hit need not build its query."""
