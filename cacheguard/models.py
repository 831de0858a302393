from typing import Any

from django.db import models


class Unexported(models.Manager[Any]):
    """Keeps a table out of `dumpdata`. Loaded elsewhere, its rows would overwrite that database's own."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Record(models.Model):
    """A committed change that Redis may not have heard of. The next audit replays it and deletes it."""

    # The table whose generation covers the change, and a digest of the changed table's key and scopes.
    root = models.CharField(max_length=128)
    layout = models.CharField(max_length=12)
    # JSON that names the rows. NULL means that anything in the table may have changed.
    payload = models.TextField(null=True)  # noqa: DJ001
    # The transaction or the connection in which a trigger made it. NULL if cacheguard made it.
    origin = models.BigIntegerField(null=True)

    exported = Unexported()
    objects = models.Manager()

    class Meta:
        db_table = "cacheguard_change"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Record {self.pk}"


class Watch(models.Model):
    """What the audits know of one guarded table, or of one tenant's schema."""

    name = models.CharField(max_length=128, primary_key=True)
    root = models.CharField(max_length=128)
    # The cache that the database serves, and since when, in milliseconds of Unix time.
    cache_id = models.BigIntegerField()
    claimed_at = models.BigIntegerField()
    # Whether the triggers pass over the statements that this cache has marked as its own.
    accepts_marks = models.BooleanField()
    # A digest of the table's catalogue entry. It is empty while the table has yet to be invalidated.
    version = models.CharField(max_length=12)

    objects = Unexported()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class Dashboard(Record):
    """Has no rows of its own. It gives the dashboard a place in the admin, and its two permissions."""

    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = "dashboard"
        default_permissions = ()
        permissions = [
            ("view_dashboard", "Can view the cache's dashboard"),
            ("operate_cache", "Can warm, pin and invalidate the cache"),
        ]
