"""What all database vendors share. Each vendor's folder extends `catalogue`, `triggers` and `writes`."""
