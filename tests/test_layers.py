"""Imports point one way, and each folder stays small."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import cacheguard

pytestmark = pytest.mark.once

PACKAGE = Path(cacheguard.__file__).parent
# Each may import only those before it. The other modules at the top are the package's face to Django.
LAYERS = """
    conf exceptions memo reasons signals core backend schema shortcuts dependencies databases adapters
    profiling writes reads recipes orm computed models operations patches
""".split()
MAX_MODULES = 16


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


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    ours = {(file, name.split(".")[1]) for file, name in imports_of(layer) if name.startswith("cacheguard.")}
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    assert {(file, other) for file, other in ours if other not in allowed} == set()


def test_no_folder_has_too_many_modules():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    counts = {folder.name: len(list(folder.glob("[!_]*.py"))) for folder in folders}
    assert {name: count for name, count in counts.items() if count > MAX_MODULES} == {}


def test_only_the_apps_config_imports_the_patches():
    users = {
        module for module, source in MODULES.items() if any(".patches." in name for name in imports(source))
    }
    assert {module for module in users if not module.startswith("cacheguard.patches")} == {"cacheguard.apps"}


@pytest.mark.parametrize("layer", ["core", "backend"])
def test_the_core_and_the_backend_know_no_models(layer):
    assert [
        each for each in imports_of(layer) if each[1].startswith(("django.db.models", "django.apps"))
    ] == []


def test_the_package_needs_nothing_else_from_the_repository():
    names = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imports(path.read_text())}
    assert names.isdisjoint({"bench", "chaos", "shop", "tests", "tools"})


def test_the_shop_needs_only_the_package():
    sources = (path.read_text() for path in (PACKAGE.parent / "shop").rglob("*.py"))
    names = {name.partition(".")[0] for source in sources for name in imports(source)}
    assert names.isdisjoint({"bench", "chaos", "tests", "tools"})


MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in sorted(PACKAGE.rglob("*.py"))
}


def test_there_is_no_import_cycle_even_for_types_or_inside_a_function():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imports(source)} - {module}
        for module, source in MODULES.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= MODULES.keys()


PRIVATE_MODULES = re.compile(
    r"django\.(db\.models\.(sql|deletion|base|query|query_utils|expressions|lookups|options|constants|fields\.\w+)"
    r"|db\.backends\.(?!signals|base\.base\.BaseDatabaseWrapper)\w+|contrib\.admin\.options)\."
)
PRIVATE_NAMES = {
    *("query", "get_compiler", "as_sql", "execute_sql", "execute_wrappers", "create_cursor", "atomic_blocks"),
    *("wrap_database_errors", "closed_in_transaction", "errors_occurred", "local_managers"),
}
DOCUMENTED_NAMES = {"_meta", "_state", "_default_manager", "_base_manager", "_asdict", "_fields", "_replace"}


def private_uses(source):
    yield from filter(PRIVATE_MODULES.match, imports(source))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            is_hidden = re.match(r"_[a-z]", node.attr) and node.attr not in DOCUMENTED_NAMES
            if is_hidden or node.attr in PRIVATE_NAMES:
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr":
            yield "setattr"


def test_djangos_private_api_stays_in_the_folders_that_adapt_to_it():
    found = {
        module: uses
        for module, source in MODULES.items()
        if not module.startswith(
            (
                "cacheguard.adapters",
                "cacheguard.computed",
                "cacheguard.recipes",
                "cacheguard.patches",
                "cacheguard.databases.base",
                "cacheguard.databases.test_runner",
                "cacheguard.profiling.callers",
                "cacheguard.operations.dashboard.admin_site",
                "cacheguard.backend",
                "cacheguard.core",
            )
        )
        and (uses := sorted(set(private_uses(source))))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    ["from django.db.models.sql import Query", "rows.query", "rows._db", "setattr(Model, 'save', f)"],
)
def test_a_use_of_djangos_private_api_is_recognised(source):
    assert list(private_uses(source))


def test_no_two_folders_import_each_other():
    """The package's own modules don't count, since Django expects some of them on top."""

    def folder_of(name):
        parts = name.split(".")
        while not PACKAGE.parent.joinpath(*parts).is_dir():
            parts.pop()
        return ".".join(parts)

    graph = {}
    for module, source in MODULES.items():
        used = {folder_of(name) for name in imports(source) if name.startswith("cacheguard.")}
        graph.setdefault(folder_of(module), set()).update(used - {folder_of(module), "cacheguard"})
    assert "cacheguard.core.read" in set(TopologicalSorter(graph).static_order())
