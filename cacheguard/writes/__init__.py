"""Finding out what each statement changed, and invalidating it around the COMMIT."""
