"""Finds the line of a project's code or template that ran a query."""

import sys
from types import FrameType

from django.template import Node

_PLUMBING = frozenset({"django", "cacheguard", "asgiref", *sys.stdlib_module_names})


def caller() -> str:
    """Return the nearest line on the stack that is not Django's or ours, such as "shop/views.py:12".

    Files are named from their top package, so that every machine names a line alike.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        if module.partition(".")[0] not in _PLUMBING:
            depth = module.count(".") + 1 + frame.f_code.co_filename.endswith("__init__.py")
            path = frame.f_code.co_filename.replace("\\", "/").split("/")[-depth:]
            return f"{'/'.join(path)}:{frame.f_lineno}"
        if frame.f_code is Node.render_annotated.__code__ and (line := _template_line(frame)):
            return line
        frame = frame.f_back
    return ""


def _template_line(frame: FrameType) -> str:
    node = frame.f_locals["self"]
    name = getattr(getattr(node, "origin", None), "template_name", None)
    token = getattr(node, "token", None)
    return f"{name}:{token.lineno}" if name and token else ""
