"""A stock Nautobot: a large site that is mostly a REST API."""
