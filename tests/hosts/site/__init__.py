"""A small site that the hosts run. It reads a row as it is imported, as many real ones do."""
