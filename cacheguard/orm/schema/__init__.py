"""What cacheguard knows about tables, keys, values and each kind of database."""
