"""Slots in Redis and the tiers around them. The core is given keys and loaders, and knows no models."""
