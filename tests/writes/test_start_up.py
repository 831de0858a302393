import os
import subprocess
import sys

from tests.app.models import Item
from tests.helpers import cached

PROJECT = """
from django.apps import AppConfig

from tests.settings import *

INSTALLED_APPS = ["early.Config", *INSTALLED_APPS]
CACHEGUARD = {"TIMEOUT": 10}


class Config(AppConfig):
    name = "early"

    def ready(self):
        self.apps.get_model("app.Item").objects.update_or_create(pk=1, defaults={"stock": 3})
"""


def test_a_write_in_the_ready_of_an_earlier_app_is_seen(items, tmp_path, pytestconfig):
    (tmp_path / "early.py").write_text(PROJECT)
    path = os.pathsep.join(map(str, [tmp_path, pytestconfig.rootpath]))
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "early", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", "import django; django.setup()"], env=environment, check=True)
    assert Item.objects.get(pk=1).stock == 3
    assert cached(lambda: Item.objects.get(pk=1).stock) == 3
