"""Imports point one way: operations -> orm -> core, and backend -> core."""

import ast
from pathlib import Path

import pytest

import cacheguard

pytestmark = pytest.mark.once

PACKAGE = Path(cacheguard.__file__).parent
SHARED = {"conf", "exceptions", "signals"}
ALLOWED = {
    **dict.fromkeys(SHARED, frozenset()),
    "core": SHARED,
    "backend": SHARED | {"core"},
    "orm": SHARED | {"core"},
    "operations": SHARED | {"core", "orm", "models"},
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would hide from this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_of(layer):
    paths = [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert paths
    return {(path.name, name) for path in paths for name in imports(path.read_text())}


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_those_below_it(layer):
    ours = {(file, name.split(".")[1]) for file, name in imports_of(layer) if name.startswith("cacheguard.")}
    assert {(file, other) for file, other in ours if other not in ALLOWED[layer] | {layer}} == set()


@pytest.mark.parametrize("layer", ["core", "backend"])
def test_the_core_and_the_backend_know_no_models(layer):
    assert [
        each for each in imports_of(layer) if each[1].startswith(("django.db.models", "django.apps"))
    ] == []


def test_the_package_needs_nothing_else_from_the_repository():
    names = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imports(path.read_text())}
    assert names.isdisjoint({"bench", "chaos", "shop", "tests", "tools"})
