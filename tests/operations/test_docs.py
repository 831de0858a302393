import re
import shlex

import pytest
from django.core.management import call_command

from shop.models import Category, Product
from tests.processes import ROOT

pytestmark = pytest.mark.once

MANUAL = (ROOT / "docs/operations.md").read_text()


@pytest.fixture(autouse=True)
def products(serving):
    category = Category.objects.create(name="Lighting", slug="lighting")
    Product.objects.bulk_create(Product(pk=pk, category=category, slug=pk, price=1) for pk in (1, 2))


def test_the_manuals_commands_succeed(capsys):
    commands = re.findall(r"^python manage\.py (.*)", MANUAL, re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        call_command(*shlex.split(command, comments=True))
        assert capsys.readouterr().out.strip()


def test_the_manuals_python_runs(monkeypatch, capsys):
    monkeypatch.setenv("METRICS_TOKEN", "t0ken")
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, {})
    assert "shop.Product pk=1: database (miss)" in capsys.readouterr().out
