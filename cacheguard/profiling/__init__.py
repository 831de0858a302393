"""Measures what the database is asked and what writes cost, for the advice that operators get."""
