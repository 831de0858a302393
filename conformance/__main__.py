"""Run the tests of Django's ORM and of packages that extend it, with and without cacheguard, and compare."""

import argparse
import shutil
import sys
from collections import defaultdict
from textwrap import indent

from conformance.comparison import Tally
from conformance.runs import RunError, Runner
from conformance.sabotage import SABOTAGES
from conformance.sources import FetchError
from conformance.suites import QUICK, SUITES, Suite
from tools.servers import DATABASE_SERVERS, ServerError

ROW = "{:22}{:>7}{:>8}{:>9}{:>8}{:>9}{:>7}{:>8}{:>13}"


def parse() -> tuple[argparse.Namespace, list[tuple[Suite, str]]]:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"some of {', '.join(SUITES)}, or django:MODULE (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help="the parts that CI runs")
    parser.add_argument("--db", choices=DATABASE_SERVERS, default="sqlite")
    parser.add_argument("-k", dest="keyword", default="", help="only these tests, as in pytest")
    parser.add_argument("--reasons", action="store_true", help="say why reads went to the database")
    parser.add_argument(
        "--sabotage", choices=SABOTAGES, default="", help="break cacheguard, and pass if that shows"
    )
    options = parser.parse_args()
    parts = []
    for part in [*options.parts, *QUICK * options.quick] or SUITES:
        name, _, path = part.partition(":")
        if name not in SUITES or (path and path not in SUITES[name].paths):
            parser.error(f"There is no part {part!r}. conformance/suites.py lists them.")
        if SUITES[name].in_debian and not shutil.which("apt-get"):
            print(f"Skipping {name}: its tests are in a Debian source package, and there is no apt-get.")
        else:
            parts += [(SUITES[name], each) for each in ([path] if path else SUITES[name].paths)]
    return options, parts


def run(runner: Runner, parts: list[tuple[Suite, str]], shows_differences: bool) -> dict[Suite, Tally]:
    tallies: dict[Suite, Tally] = defaultdict(Tally)
    for suite, path in parts:
        tally = tallies[suite]
        known = len(tally.unexplained)
        print(f"{suite.name}:{path}", flush=True)
        tally.add(runner.plain(suite, path), runner.guarded(suite, path))
        for difference in tally.unexplained[known:] if shows_differences else ():
            print(f"  DIFFERS {difference.test}\n{indent(difference.detail, '    ')}", flush=True)
    return tallies


def report(tallies: dict[Suite, Tally], with_reasons: bool) -> None:
    excused = defaultdict(list)
    for suite, tally in tallies.items():
        for difference in tally.excused:
            excused[difference.reason].append(f"  {suite.name}: {difference.test}")
    for reason, tests in excused.items():
        print(f"\nExcused: {reason}", *tests, sep="\n")
    for suite, tally in tallies.items():
        for message, count in tally.warnings.most_common(10):
            print(f"\nLogged in {suite.name} ({count}): {message}")
    print(
        "\n" + ROW.format("", "pass", "others", "excused", "differ", "reads", "hits", "memory", "recipe uses")
    )
    for suite, tally in tallies.items():
        counts = tally.passing, tally.others, len(tally.excused), len(tally.unexplained)
        shares = f"{tally.share('memory', 'redis'):.0%}", f"{tally.share('memory'):.0%}"
        print(ROW.format(suite.name, *counts, tally.tiers.total(), *shares, tally.recipe_uses))
        for reason, count in tally.reasons.most_common(15 if with_reasons else 0):
            print(f"{count:>12}  {reason}")


def problems(suite: Suite, tally: Tally) -> list[str]:
    found = [f"{suite.name}: {difference.test} differs" for difference in tally.unexplained]
    if tally.passing <= tally.others:
        found.append(f"{suite.name}: most tests don't pass even without cacheguard")
    if tally.share("memory", "redis") < suite.min_hits:
        found.append(f"{suite.name}: fewer than {suite.min_hits:.0%} of the reads were hits")
    return found


def main() -> int:
    options, parts = parse()
    try:
        with Runner(options.db, options.keyword, options.sabotage) as runner:
            tallies = run(runner, parts, shows_differences=not options.sabotage)
    except (FetchError, RunError, ServerError) as error:
        sys.exit(str(error))
    report(tallies, options.reasons)
    if options.sabotage:
        is_caught = any(tally.unexplained for tally in tallies.values())
        print("\nThe sabotage was caught." if is_caught else "\nFAILED: the sabotage went unnoticed.")
        return 0 if is_caught else 1
    found = [problem for suite, tally in tallies.items() for problem in problems(suite, tally)]
    print("", *(f"FAILED {problem}" for problem in found), sep="\n")
    if not found:
        print("No unexplained difference.")
    return 1 if found or not tallies else 0


if __name__ == "__main__":
    sys.exit(main())
