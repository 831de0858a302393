from django.db import models

from cacheguard import GuardedManager


class Label(models.Model):
    name = models.CharField(max_length=50, primary_key=True)
    text = models.CharField(max_length=50)

    objects = GuardedManager()


class Note(models.Model):
    """Guarded only where the settings list it."""

    text = models.CharField(max_length=50)


def _counter(number):
    fields = {"count": models.IntegerField(db_default=0), "objects": GuardedManager()}
    return type(f"Counter{number}", (models.Model,), {**fields, "__module__": __name__})


# Tables that have nothing to do with each other.
COUNTERS = [_counter(number) for number in range(8)]
