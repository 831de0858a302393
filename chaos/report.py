"""The table that a run prints."""

from collections import Counter
from collections.abc import Sequence

from chaos.checker import Findings

_LINE = "{:<19}{:>10}{:>8}{:>7}{:>9}{:>8}{:>11}{:>10}{:>10}{:>7}{:>9}{:>9}{:>9}{:>5}  {}"

_ABOVE = "||||||reads near|stalest|stalest|mixed|breaker|slowest|slowest||"
_BELOW = (
    "scenario|reads|memory|redis|database|commits|a fault|elsewhere|near one|there|openings|read|write|s|"
)

HEADING = "\n".join(_LINE.format(*words.split("|")).rstrip() for words in (_ABOVE, _BELOW))


def line(name: str, findings: Findings, seconds: float, verdict: str) -> str:
    reads = findings.reads or 1
    return _LINE.format(
        name,
        f"{findings.reads:,}",
        *(f"{findings.tiers[tier] / reads:.1%}" for tier in ("memory", "redis", "database")),
        f"{findings.commits:,}",
        f"{findings.near_fault / reads:.0%}",
        f"{findings.worst:.3f} s",
        f"{findings.worst_near_fault:.3f} s" if findings.near_fault else "-",
        findings.mixed_near_fault,
        len(findings.openings),
        f"{findings.slowest_read:.2f} s",
        f"{findings.slowest_write:.2f} s",
        f"{seconds:.0f}",
        verdict,
    )


def remarks(findings: Findings, with_examples: bool) -> list[str]:
    lines = [f"{count:,} x {kind}" for kind, count in findings.violations.items()]
    if findings.refused:
        lines.append(f"{findings.refused} saves of an instance that was read near a fault were refused")
    if findings.unprovoked:
        lines.append(f"{findings.unprovoked} breaker openings that no fault explains: is the machine busy?")
    return [f"    {each}" for each in (*lines, *(findings.examples if with_examples else ()))]


def total(parts: Sequence[Findings]) -> Findings:
    return Findings(
        tiers=sum((each.tiers for each in parts), Counter()),
        commits=sum(each.commits for each in parts),
        near_fault=sum(each.near_fault for each in parts),
        worst=max(each.worst for each in parts),
        worst_near_fault=max(each.worst_near_fault for each in parts),
        mixed_near_fault=sum(each.mixed_near_fault for each in parts),
        slowest_read=max(each.slowest_read for each in parts),
        slowest_write=max(each.slowest_write for each in parts),
        refused=sum(each.refused for each in parts),
        unprovoked=sum(each.unprovoked for each in parts),
        openings=[opening for each in parts for opening in each.openings],
        violations=sum((each.violations for each in parts), Counter()),
    )
