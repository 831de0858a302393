"""Random writes and reads for the state machine. Few distinct values, so that they keep meeting."""

from dataclasses import dataclass

from django.db import connection
from django.db.models import F, Q
from hypothesis import strategies as st

from tests.app.models import Book, Item, Place, Restaurant, Shelf, Tag
from tests.reads.oracle import sql
from tests.reads.zoo.models import Account, Profile

numbers = st.integers(1, 5)
maybe_numbers = st.none() | numbers
words = st.sampled_from(["a", "A", "b", "c", "d"])
maybe_words = st.none() | words
flags = st.booleans()

COLUMNS = {
    Book: {
        "slug": maybe_words,
        "stock": numbers,
        "rank": maybe_numbers,
        "active": flags,
        "shelf_id": maybe_numbers,
    },
    Item: {"slug": maybe_words, "stock": numbers, "active": flags, "shelf_id": maybe_numbers},
    Shelf: {"name": words},
    Tag: {},
    Place: {"name": words},
    Restaurant: {"name": words, "stars": numbers},
    Account: {"email": maybe_words, "number": maybe_numbers, "team": maybe_numbers, "is_lead": flags},
    Profile: {"account_id": maybe_numbers, "mentor_id": maybe_numbers, "motto": words},
}
JOINED = {
    Book: {"shelf__name": words, "tags__name": words, "shelf__items__stock": numbers},
    Item: {"shelf__name": words},
    Shelf: {"books": numbers, "books__active": flags, "books__rank": numbers, "books__tags__name": words},
    Tag: {"books__stock": numbers, "books__shelf__name": words},
    Place: {"restaurant": numbers, "restaurant__stars": numbers},
    Account: {"profile": numbers, "profile__motto": words, "pupils__motto": words},
}
RELATED = {
    Book: ["shelf"],
    Item: ["shelf"],
    Place: ["restaurant"],
    Account: ["profile", "profile__mentor"],
    Profile: ["account", "mentor", "mentor__profile"],
}
UNIQUE = {Book: ["slug"], Item: ["slug"], Account: ["email", "number"], Profile: ["account_id"]}


def keys(model):
    return words if model is Tag else numbers


@dataclass(frozen=True)
class Chain:
    """Calls on a model's manager, in a form that Hypothesis can print."""

    model: type
    calls: tuple = ()

    def then(self, name, /, *args, **kwargs):
        return Chain(self.model, (*self.calls, (name, args, kwargs)))

    def __call__(self):
        result = self.model.objects.all()
        for name, args, kwargs in self.calls:
            result = (
                FUNCTIONS[name](result, *args)
                if name in FUNCTIONS
                else getattr(result, name)(*args, **kwargs)
            )
        return result


def save(rows, values, update_fields):
    rows.model(**values).save(update_fields=update_fields)


def upsert(rows, values, fields):
    target = ["pk"] if connection.features.supports_update_conflicts_with_target else None
    rows.bulk_create(
        [rows.model(**values)], update_conflicts=True, update_fields=fields, unique_fields=target
    )


def raw_update(rows, column, value, pk):
    meta = rows.model._meta.get_field(column).model._meta
    sql(f"UPDATE {meta.db_table} SET {connection.ops.quote_name(column)} = %s WHERE id = %s", value, pk)


FUNCTIONS = {
    "list": list,
    "sorted": lambda rows: sorted(rows, key=lambda row: row.pk),
    "by_key": lambda found: sorted(found.items()),
    "slice": lambda rows, start, length: rows[start : start + length],
    "follow": getattr,
    "save": save,
    "upsert": upsert,
    "insert": lambda rows, many: rows.bulk_create(
        [rows.model(**each) for each in many], ignore_conflicts=True
    ),
    "update_each": lambda rows, many, fields: rows.bulk_update([rows.model(**each) for each in many], fields),
    "raw_update": raw_update,
    "raw": lambda rows, *statement: sql(*statement),
}


def comparisons(name, values):
    lookups = ["exact", "exact", "gt", "lte"] + (["iexact", "startswith"] if values is words else [])
    return st.one_of(
        st.builds(lambda lookup, value: Q((f"{name}__{lookup}", value)), st.sampled_from(lookups), values),
        st.lists(values, max_size=4).map(lambda some: Q((f"{name}__in", some))),
        flags.map(lambda flag: Q((f"{name}__isnull", flag))),
    )


def conditions(model, joined):
    present = {maybe_numbers: numbers, maybe_words: words}
    names = {"pk": keys(model), **COLUMNS[model], **(JOINED.get(model, {}) if joined else {})}
    one = st.one_of([comparisons(name, present.get(values, values)) for name, values in names.items()])
    return st.one_of(one, one, st.builds(Q.__or__, one, one), st.builds(lambda a, b: a & ~b, one, one))


CONDITIONS = {(model, joined): conditions(model, joined) for model in COLUMNS for joined in (False, True)}
ROWS = {model: st.fixed_dictionaries({"pk": keys(model), **columns}) for model, columns in COLUMNS.items()}
MODELS = st.sampled_from([Book, Book, *COLUMNS])


def some(draw, names, least=0):
    return draw(st.lists(st.sampled_from(names), min_size=least, max_size=2, unique=True)) if names else []


def filtered(draw, chain, joined):
    for method in draw(st.lists(st.sampled_from(["filter", "filter", "exclude"]), max_size=2)):
        chain = chain.then(method, draw(CONDITIONS[chain.model, joined]))
    return chain


def shaped(draw, chain):
    model = chain.model
    method, names = draw(
        st.sampled_from(
            [
                ("all", []),
                ("select_related", RELATED.get(model, [])),
                ("select_related", RELATED.get(model, [])),
                ("only", list(COLUMNS[model])),
                ("defer", list(COLUMNS[model])),
                ("prefetch_related", RELATED.get(model, [])),
            ]
        )
    )
    return chain.then(method, *some(draw, names, least=1)) if names else chain


def ordered(draw, chain):
    """By the key last, since SQL leaves the order of ties open."""
    names = some(draw, [*COLUMNS[chain.model], *JOINED.get(chain.model, ())])
    chain = chain.then("order_by", *(draw(st.sampled_from(["", "-"])) + name for name in (*names, "pk")))
    return chain.then("reverse") if draw(flags) else chain


@st.composite
def lookups(draw):
    model = draw(MODELS)
    chain = shaped(draw, filtered(draw, Chain(model), joined=False)) if draw(flags) else Chain(model)
    name = draw(st.sampled_from(["pk", *UNIQUE.get(model, ())]))
    values = keys(model) if name == "pk" else COLUMNS[model][name]
    kind, several = (
        draw(st.sampled_from(["get", "follow", "in_bulk", "in"])),
        st.lists(values, min_size=1, max_size=5),
    )
    if kind == "in_bulk":
        return chain.then("in_bulk", draw(several), field_name=name).then("by_key")
    if kind == "in":
        return ordered(draw, chain.then("filter", **{f"{name}__in": draw(several)})).then("list")
    chain = chain.then("get", **{name: draw(values)})
    return chain.then("follow", RELATED[model][0]) if kind == "follow" and model in RELATED else chain


@st.composite
def querysets(draw):
    chain = Chain(draw(MODELS))
    managers = {Book: (Shelf, "books"), Tag: (Book, "tags")}
    if chain.model in managers and draw(flags):
        owner, name = managers[chain.model]
        start = Chain(owner).then("get", pk=draw(numbers)).then("follow", name).then("all")
    else:
        start = None
    chain = filtered(draw, chain, joined=True)
    chain = chain.then("distinct") if draw(numbers) == 5 else chain
    end = draw(st.sampled_from(["list", "slice", "count", "exists", "first", "last", "sorted"]))
    if end in ("list", "slice", "first", "last"):
        chain = ordered(draw, chain)
    chain = shaped(draw, chain)
    chain = (
        chain.then("slice", draw(st.integers(0, 2)), draw(numbers)).then("list")
        if end == "slice"
        else chain.then(end)
    )
    return Chain(start.model, start.calls + chain.calls) if start else chain


@st.composite
def writes(draw, model):
    chain, row, columns = Chain(model), draw(ROWS[model]), list(COLUMNS[model])
    changed = some(draw, columns, least=1)
    kinds = ["save", "save", "delete"] + ["update", "update", "update_one", "save_some", "raw"] * bool(
        columns
    )
    kinds += ["insert", "upsert", "update_each"] * bool(columns and model is not Restaurant)
    kinds += ["sell", "tag", "tag", "untag"] * (model is Book)
    one, values = chain.then("filter", pk=row["pk"]), {name: row[name] for name in changed}
    return {
        "save": lambda: chain.then("save", row, None),
        "save_some": lambda: chain.then("save", row, changed),
        "delete": lambda: one.then("filter", draw(CONDITIONS[model, True]) if draw(flags) else Q()).then(
            "delete"
        ),
        "update": lambda: filtered(draw, chain, joined=True).then("update", **values),
        "update_one": lambda: one.then("update", **values),
        "sell": lambda: one.then("filter", stock__gt=0).then("update", stock=F("stock") - 1),
        "insert": lambda: chain.then("insert", [row, draw(ROWS[model])]),
        "upsert": lambda: chain.then("upsert", row, changed),
        "update_each": lambda: chain.then("update_each", [row, draw(ROWS[model])], changed),
        "raw": lambda: (
            chain.then("raw", "UPDATE app_restaurant SET stars = %s", row["stars"])
            if model is Restaurant
            else chain.then("raw_update", changed[0], row[changed[0]], row["pk"])
        ),
        "tag": lambda: (
            one.then("get").then("follow", "tags").then(draw(st.sampled_from(["add", "remove"])), draw(words))
        ),
        "untag": lambda: chain.then("raw", "DELETE FROM app_book_tags WHERE book_id = %s", row["pk"]),
    }[draw(st.sampled_from(kinds))]()
