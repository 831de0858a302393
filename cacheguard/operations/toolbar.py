# mypy: allow-untyped-calls
"""A django-debug-toolbar panel that lists a request's reads, and why any went to the database."""

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING

from debug_toolbar.panels import Panel
from debug_toolbar.toolbar import DebugToolbar
from django.http import HttpRequest, HttpResponse

from cacheguard.reads.explain import MAX_READS, Read, explain

if TYPE_CHECKING:
    from debug_toolbar._stubs import GetResponse


class CacheguardPanel(Panel):
    title = "Cacheguard"
    template = "cacheguard/panel.html"
    is_async = True

    def __init__(self, toolbar: DebugToolbar, get_response: "GetResponse") -> None:
        super().__init__(toolbar, get_response)
        self._explaining = ExitStack()
        self._reads: list[Read] = []

    @property
    def nav_subtitle(self) -> str:
        stats = self.get_stats()
        return f"{stats.get('hits', 0)} of {len(stats.get('reads', ()))} reads from the cache"

    def enable_instrumentation(self) -> None:
        self._explaining.close()
        self._reads = self._explaining.enter_context(explain())

    def disable_instrumentation(self) -> None:
        self._explaining.close()

    def generate_stats(self, request: HttpRequest, response: HttpResponse) -> None:
        tiers = Counter(read.tier for read in self._reads)
        self.record_stats(
            {
                "reads": [read._asdict() for read in self._reads],
                "tiers": tiers.most_common(),
                "hits": tiers["memory"] + tiers["redis"],
                "is_cut_short": len(self._reads) == MAX_READS,
            }
        )
