"""Rows that the whole fleet reads often: finding them, pinning them and spreading them."""
