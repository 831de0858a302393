"""`manage.py cacheguard`."""
