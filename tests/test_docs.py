"""The manual's examples run, and its links and options exist."""

import re
import unittest
from pathlib import Path

import pytest
from django.db.models.base import ModelBase
from django.test.utils import isolate_apps

from cacheguard import conf
from cacheguard.reasons import Reason
from cacheguard.schema.policies import policy_options

pytestmark = pytest.mark.once

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{name}-{number}")
    for name in ("README.md", "docs/adopting.md", "docs/guarantees.md", "docs/policies.md", "docs/queries.md")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(serving, settings, code):
    names = {"__name__": "tests.app.example", "INSTALLED_APPS": []}
    with isolate_apps("tests.app"):
        exec(code, names)
    settings.CACHEGUARD = names.get("CACHEGUARD", {})
    conf.project()
    for defined in names.values():
        if isinstance(defined, ModelBase):
            options = policy_options(defined, {})
            assert options is not None
            conf.policy(options)
        elif getattr(defined, "__module__", "") == names["__name__"] and issubclass(
            defined, unittest.TestCase
        ):
            result = unittest.defaultTestLoader.loadTestsFromTestCase(defined).run(unittest.TestResult())
            assert (result.testsRun, result.errors, result.failures) == (1, [], [])


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_option_is_documented():
    text = (ROOT / "docs/policies.md").read_text()
    names = [*conf.POLICY_RULES, *map(str.upper, conf.PROJECT_RULES)]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_reason_of_a_read_is_documented():
    text = (ROOT / "docs/queries.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in text] == []


def test_the_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("cacheguard/**/*.py"), *ROOT.glob("cacheguard/templates/**/*.html")]
    named = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    text = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text] == []
