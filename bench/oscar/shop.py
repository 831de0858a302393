"""The shop, as the benchmark's main process sees it."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from bench.contenders import CACHALOT, CACHE_PAGE, CACHED_VIEW_AS, CACHEOPS, FRAGMENTS, GUARD, PAGES, PLAIN
from bench.journeys.site import Site

ORM_SYSTEMS = PLAIN, GUARD, CACHEOPS, CACHALOT
PAGE_SYSTEMS = PAGES, FRAGMENTS, CACHE_PAGE, CACHED_VIEW_AS
LISTINGS = "catalogue", "category"
KINDS_OF_PAGE = *LISTINGS, "product", "variants", "basket"


class Shop(Site):
    package = "bench.oscar"

    def prepare(self, folder: Path) -> dict[str, str]:
        Image.new("RGB", (300, 300), "teal").save(folder / "photo.jpg")
        return {}


class Tour(NamedTuple):
    """What to measure: the kinds of page in `warm_pages`, a listing under new URLs, and mixed traffic."""

    requests: int
    warm_pages: Collection[str] = ()
    new_urls: int = 0
    # How much of the mixed traffic a system gets in one turn.
    turn: int = 50
    profile: Path | None = None
    list_misses: bool = False
