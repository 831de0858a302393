"""Prints the journey's figures."""

from collections.abc import Mapping

from bench.contenders import PLAIN
from bench.counting import OTHER_SQL, REDIS, SELECTS
from bench.journeys.results import CPU, WALL, Result
from bench.report import figure, table


def show_mixed(title: str, results: Mapping[str, Result]) -> None:
    each, plain = results.values(), results.get(PLAIN)
    rows: list[list[object]] = [[name, *(result.per_page(name) for result in each)] for name in (WALL, CPU)]
    rows += [
        [name, *(result.with_background(kind) for result in each)]
        for kind, name in ((SELECTS, "SELECTs"), (OTHER_SQL, "other SQL"), (REDIS, "Redis calls"))
    ]
    if plain:
        rows.insert(1, ["times as fast", *(f"{speed_up(result, plain):.2f}" for result in each)])
        wrong = (len(list(result.differences(plain))) for result in each)
        rows.append([f"wrong pages in {len(plain.pages()):,}", *wrong])
    table([title, *results], rows)


def show_warm(results: Mapping[str, Result]) -> None:
    def cell(result: Result, page: str) -> str:
        return f"{figure(result.per_page(WALL, page))} ms, {result.per_page(SELECTS, page):.3g}"

    pages = next(iter(results.values())).warm_pages
    rows = ([page, *(cell(result, page) for result in results.values())] for page in pages)
    table(["a warm page: time, SELECTs", *results], rows)


def speed_up(result: Result, other: Result) -> float:
    return other.per_page(WALL) / result.per_page(WALL)
