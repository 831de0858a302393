"""Hides psycopg 3 under `--driver=psycopg2`. Django uses psycopg2 only if this import fails."""

raise ModuleNotFoundError("psycopg 3 is hidden by --driver=psycopg2", name="psycopg")
