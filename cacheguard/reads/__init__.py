"""Answering queries from the cache, or deciding that the database must."""
