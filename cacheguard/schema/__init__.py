"""What cacheguard knows about models: their tables, keys, values and policies."""
