from django.db import models


class Record(models.Model):
    """A commit that Redis may not have heard of. Both fields are JSON lists of slots' names."""

    generations = models.TextField()
    slots = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Record {self.pk}"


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
