"""What the crowd saw, as a table and as a verdict."""

from collections.abc import Mapping, Sequence

from tools.flash_sale.crowd import Page
from tools.flash_sale.sale import Act

Run = Mapping[Act, Sequence[Page]]

# After a write from outside Django, and while Redis fails, a read may be stale for this many seconds.
BOUND = 2.0
_COLUMNS = f"{'Queries':>9}{'p50 ms':>8}{'p99 ms':>8}{'Stale':>7}"


def _staleness(pages: Sequence[Page]) -> list[float]:
    return [page.stale_for for page in pages if page.stale_for is not None]


def _cells(pages: Sequence[Page]) -> str:
    times = sorted(page.seconds * 1000 for page in pages)
    p50, p99 = (times[int(len(times) * share)] for share in (0.5, 0.99))
    return f"{sum(page.queries for page in pages):>9,}{p50:>8.1f}{p99:>8.1f}{len(_staleness(pages)):>7,}"


def table(cached: Run, uncached: Run) -> str:
    lines = [(act.title, cached[act], uncached[act]) for act in cached]
    everything = [[page for pages in run.values() for page in pages] for run in (cached, uncached)]
    lines.append(("In all", everything[0], everything[1]))
    width = len(_COLUMNS)
    return "\n".join(
        [
            f"{'':<34}{'With cacheguard':>{width}}  |{'Without':>{width}}",
            f"{'':<28}{'Pages':>6}{_COLUMNS}  |{_COLUMNS}",
            *(f"{title:<28}{len(ours):>6,}{_cells(ours)}  |{_cells(plain)}" for title, ours, plain in lines),
        ]
    )


def verdict(cached: Run, uncached: Run) -> tuple[bool, list[str]]:
    """Whether every promise was kept, and what there is to say."""
    kept, notes = True, []
    for name, run in (("with the cache", cached), ("without the cache", uncached)):
        for act, pages in run.items():
            if failed := sum(page.failed for page in pages):
                kept = False
                notes.append(f"FAILED: {act.title}, {name}: {failed:,} pages were wrong or did not come.")
            if stale := _staleness(pages):
                excused = run is cached and pages[0].may_lag and max(stale) <= BOUND
                kept &= excused
                what = f"{act.title}, {name}: a price was shown up to {max(stale):.2f} s after its edit."
                notes.append(f"{what} The bound here is {BOUND:g} s." if excused else f"FAILED: {what}")
    return kept, notes or ["Every page had the latest price."]
