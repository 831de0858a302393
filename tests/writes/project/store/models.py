import os

from django.db import models

from cacheguard import GuardedManager


class Lamp(models.Model):
    name = models.CharField(max_length=50)
    if os.environ.get("STORE_VERSION") == "2":
        watts = models.IntegerField(db_default=40)

    objects = GuardedManager()
