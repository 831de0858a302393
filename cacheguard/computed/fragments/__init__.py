"""Template fragments: the tag, what watches its context, and the forecast of what it would save."""
