"""Finds the line of a project's code or template that ran a query."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from django.template import Node
from django.template.loader_tags import BlockNode, ExtendsNode

_PLUMBING = frozenset({"django", "cacheguard", "asgiref", *sys.stdlib_module_names})
# Whatever called these, such as a WSGI wrapper or an earlier middleware, had no part in the query.
_ENTRIES = ("django.core.handlers.", "django.core.management.base")
# These only pass a query on.
_INNER = ("django.db.", "django.utils.", "django.template.")
_INSTALLED = ("site-packages", "dist-packages")


class Caller(NamedTuple):
    line: str
    # Whether the project made the call itself, and so can change it.
    is_own: bool


def _frames() -> Iterator[tuple[FrameType, str]]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame, str(frame.f_globals.get("__name__", ""))
        frame = frame.f_back


def find_caller() -> Caller:
    """Return the project's nearest line, such as "shop/views.py:12", or failing that the view.

    If a package made the call, its line follows: "api/views.py:30 via rest_framework/pagination.py:211".
    """
    package = django = view = ""
    for frame, module in _frames():
        if module.startswith(_ENTRIES):
            match = frame.f_code.co_name == "_get_response" and frame.f_locals["request"].resolver_match
            view = match._func_path if match else ""
            break
        if module == Node.__module__ and frame.f_code.co_name == "render_annotated":
            path, line = _in_template(frame)
        elif module.partition(".")[0] not in _PLUMBING and not _is_execute_wrapper(frame):
            path, line = frame.f_code.co_filename, _in_code(frame)
        else:
            if not django and module.startswith("django.") and not module.startswith(_INNER):
                django = _in_code(frame)
            continue
        if line and not any(folder in path for folder in _INSTALLED):
            return Caller(f"{line} via {package}" if package else line, is_own=not package)
        package = package or line
    return Caller(" via ".join(filter(None, (view, package or django))), is_own=False)


def caller() -> str:
    return find_caller().line


def is_migrating() -> bool:
    return any(module == "django.core.management.commands.migrate" for _, module in _frames())


def _is_execute_wrapper(frame: FrameType | None) -> bool:
    """Return whether Django's cursor called this code, as it does a query logger."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("django."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_execute_with_wrappers"


def _in_code(frame: FrameType) -> str:
    """Name the file from its top package, so that every machine names a line alike."""
    file = frame.f_code.co_filename
    depth = str(frame.f_globals.get("__name__")).count(".") + 1 + file.endswith("__init__.py")
    path = file.replace("\\", "/").split("/")[-depth:]
    return f"{'/'.join(path)}:{frame.f_lineno}"


def _in_template(frame: FrameType) -> tuple[str, str]:
    """Return the template's path, and its line."""
    node = frame.f_locals["self"]
    origin, token = getattr(node, "origin", None), getattr(node, "token", None)
    # These only render another template's nodes.
    if origin and origin.template_name and token and not isinstance(node, BlockNode | ExtendsNode):
        return str(origin.name), f"{origin.template_name}:{token.lineno}"
    return "", ""
