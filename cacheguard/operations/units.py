"""Figures as people read them, in the terminal and in templates."""

from django.template import Library
from django.template.defaultfilters import filesizeformat

register = Library()


@register.filter
def percent(share: float | None) -> str:
    """Round down, so that 100% means all."""
    return "-" if share is None else f"{int(share * 1000 + 1e-9) / 10:g}%"


@register.filter
def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds < 1:
        return f"{seconds * 1000:.{int(0 < seconds < 0.01)}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: int) -> str:
    return filesizeformat(count).replace("\xa0", " ")
