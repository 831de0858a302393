"""Reads the SQL that a `Subquery` with a template of its own puts around its query.

Only a small part of SQL is understood: joins, comparisons and plain aggregates, with qualified columns.
"""

import re

# What stands for the inner query.
HOLE = "?"

_TOKEN = re.compile(r'"\w+"|`\w+`|\w+|\'[%_]*\'|<=|>=|<>|!=|\|\||[().*=<>+?-]|(\S)')
_KEYWORDS = frozenset(
    """
    all and array as avg by count distinct exists false from group having in inner is join left like limit
    max min not null on or order outer select sum true where
    """.split()
)


def tables_in(fragment: str) -> list[str] | None:
    """Return the tables that the fragment reads, or None unless it is sure to depend on nothing else."""
    matches = list(_TOKEN.finditer(fragment))
    if "--" in fragment or any(match[1] for match in matches):
        return None
    tokens = [match[0].lower() if match[0].lower() in _KEYWORDS else match[0] for match in matches]
    tables: list[str] = []
    defined, qualifiers = set(), set()
    for earlier, before, token, after in zip(
        ["", "", *tokens], ["", *tokens], tokens, [*tokens[1:], ""], strict=False
    ):
        if not _is_name(token):
            continue
        name = token.strip('"`')
        if after == "(" or (before in (".", "from", "join") and after == "."):
            return None  # a function, or a name in another schema
        if before in ("from", "join"):
            tables.append(name)
            defined.add(name)
        elif after == ".":
            qualifiers.add(name)
        elif before in ("as", ")") or (_is_name(before) and earlier in ("from", "join")):
            defined.add(name)
        elif before != ".":
            return None  # perhaps a column of the outer query, or CURRENT_DATE
    return tables if qualifiers <= defined else None


def _is_name(token: str) -> bool:
    return bool(re.match(r'["`]|[^\W\d]', token)) and token not in _KEYWORDS
