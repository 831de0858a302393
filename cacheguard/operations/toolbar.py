# mypy: allow-untyped-calls
"""A django-debug-toolbar panel that lists a request's reads and computed blocks, and why any was no hit."""

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING

from debug_toolbar.panels import Panel
from debug_toolbar.toolbar import DebugToolbar
from django.http import HttpRequest, HttpResponse

from cacheguard.reads.explain import BLOCK_TIERS, MAX_READS, Read, explain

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
        reads = f"{stats.get('hits', 0)} of {len(stats.get('reads', ()))} reads from the cache"
        blocks = stats.get("blocks")
        return f"{reads}, {stats['reused']} of {len(blocks)} blocks reused" if blocks else reads

    def enable_instrumentation(self) -> None:
        self._explaining.close()
        self._reads = self._explaining.enter_context(explain())

    def disable_instrumentation(self) -> None:
        self._explaining.close()

    def generate_stats(self, request: HttpRequest, response: HttpResponse) -> None:
        blocks = [read for read in self._reads if read.tier in BLOCK_TIERS]
        reads = [read for read in self._reads if read.tier not in BLOCK_TIERS]
        tiers = Counter(read.tier for read in reads)
        self.record_stats(
            {
                "reads": [read._asdict() for read in reads],
                "blocks": [block._asdict() for block in blocks],
                "reused": sum(block.tier == "reused" for block in blocks),
                "tiers": tiers.most_common(),
                "hits": tiers["memory"] + tiers["redis"],
                "is_cut_short": len(self._reads) == MAX_READS,
            }
        )
