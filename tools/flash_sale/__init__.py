"""A bounded crowd for the local demo, beside the same crowd for the same shop without the cache."""
