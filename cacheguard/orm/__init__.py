"""The manager and the queryset that projects use. Cached pickles name `cacheguard.orm.queryset`."""
