from django.db import models


class Record(models.Model):
    """A commit that Redis may not have heard of. Both fields are JSON lists of slots' names."""

    generations = models.TextField()
    slots = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Record {self.pk}"
