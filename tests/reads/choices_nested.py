"""Random nested queries over several tables, and writes to them.

Each is made as source text, so that a failure shows a line to paste, and so that every call builds its
expressions anew. SQL leaves the order of ties open, so each query orders by all that it selects.
"""

import re
from datetime import UTC, datetime, timedelta
from random import Random

from django.db import models, transaction
from django.db.models import functions
from django.utils import timezone

from tests.reads.nested import MODELS, Gadget, Link, Offer, Product, Shop, Topic
from tests.reads.oracle import sql
from tests.reads.zoo.models import Label

START = datetime(2030, 1, 1, 23, 59, 30, 500, UTC)
KEYS = range(1, 4)


def moment(number):
    return START + timedelta(seconds=10 * number)


def edit(model, pk, **values):
    row = model.objects.get(pk=pk)
    vars(row).update(values)
    row.save()


@transaction.atomic
def replace(row):
    """Deferred foreign keys let a row be deleted and inserted again, under the rows that refer to it."""
    type(row).objects.filter(pk=row.pk)._raw_delete("default")
    row.save()


NAMES = {
    **vars(functions),
    **vars(models),
    **{model.__name__: model for model in (*MODELS, Label)},
    "KT": models.fields.json.KT,
    "Link": Link,
    "edit": edit,
    "moment": moment,
    "replace": replace,
    "sql": sql,
    "timedelta": timedelta,
    "timezone": timezone,
}


class Call(str):
    __slots__ = ("code",)

    def __call__(self):
        if not hasattr(self, "code"):
            self.code = compile(self, "<generated>", "eval")
        return eval(self.code, NAMES)


def relations(model):
    return [
        each
        for each in model._meta.get_fields()
        if each.related_model in MODELS and not each.name.endswith("_ptr")
    ]


def keys_of(model):
    return [each for each in relations(model) if each.many_to_one]


def columns(model, kind=models.Field):
    fields = model._meta.concrete_fields
    return [each for each in fields if isinstance(each, kind) and not each.primary_key]


class Choices:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.pick = self.rng.choice

    def one_of(self, *makers):
        return self.pick(makers)()

    def maybe(self, make, chance=0.5):
        return make() if self.rng.random() < chance else ""

    def key(self):
        return self.pick(KEYS)

    def word(self):
        return repr(self.pick(["a", "b", "ab"]))

    def value(self, field):
        if field.null and self.rng.random() < 0.15:
            return "None"
        return {
            "CharField": self.word,
            "DateTimeField": lambda: f"moment({self.rng.randrange(12)})",
            "JSONField": lambda: repr({self.pick("xy"): self.key()}),
        }.get(field.get_internal_type(), self.key)()


class Reads(Choices):
    """`depth` is how many more levels of expressions and subqueries may follow."""

    def path(self, model, kind=models.IntegerField):
        """Return the name of a column of this kind, up to two relations away."""
        names, reached = [], model
        for _ in range(self.pick([0, 0, 0, 1, 1, 2])):
            relation = self.pick(relations(reached))
            names, reached = [*names, relation.name], relation.related_model
        found = columns(reached, kind)
        return "__".join([*names, self.pick(found).name]) if found else self.path(model, kind)

    def pin(self, model):
        name = self.pick(
            ["pk", self.pick(relations(model)).name, *[each.name for each in keys_of(model)] * 2]
        )
        return self.one_of(
            lambda: f"{name}={self.key()}",
            lambda: f"{name}={self.key()}",
            lambda: f"{name}__in={self.rng.sample(KEYS, 2)}",
            lambda: f"{self.path(model, models.ForeignKey)}={self.key()}",
        )

    def on_the_clock(self, model):
        name, now = self.path(model, models.DateTimeField), "timezone.now()"
        return self.one_of(
            lambda: f"Q({name}__{self.pick(['gt', 'gte', 'lt', 'lte'])}={now})",
            lambda: f"Q({name}__{self.pick(['gt', 'lte'])}={now} - timedelta(minutes=1))",
            lambda: f"Q({name}__range=({now}, {now} + timedelta(minutes=1)))",
        )

    def condition(self, model, depth):
        flat = [
            lambda: f"Q({self.path(model)}__{self.pick(['exact', 'gt', 'lte'])}={self.key()})",
            lambda: f"Q({self.path(model)}__{self.pick(['gte', 'lt'])}=F({self.path(model)!r}))",
            lambda: f"Q({self.path(model, models.CharField)}__contains={self.word()})",
            lambda: f"Q({self.pick(relations(model)).name}__isnull={self.pick([True, False])})",
            lambda: (
                f"Q({self.path(model, models.JSONField)}__{self.pick(['x__gt=1', 'y=2', 'x__isnull=False'])})"
            ),
            lambda: f"Q({self.path(model, models.DateTimeField)}__{self.pick(['day=2', 'second__lt=25'])})",
            lambda: f"Q({self.pin(model)})",
            lambda: self.on_the_clock(model),
            lambda: self.on_the_clock(model),
        ]
        if not depth:
            return self.one_of(*flat)
        relation = self.pick(relations(model))
        return self.one_of(
            lambda: self.one_of(*flat),
            lambda: self.one_of(*flat),
            lambda: f"({self.condition(model, depth - 1)} {self.pick('||&^')} {self.condition(model, 0)})",
            lambda: f"~{self.condition(model, depth - 1)}",
            lambda: f"Q(Exists({self.correlated(model, depth - 1)[1]}))",
            lambda: f"Q({relation.name}__in={self.rows(relation.related_model, depth - 1)})",
            lambda: f"Q(size__lte={self.scalar(model, depth - 1)})",
        )

    def correlated(self, model, depth):
        """Return a model, and those of its rows that belong to the outer query's row."""
        relation = self.pick(relations(model))
        other, link = relation.related_model, f"{relation.remote_field.name}=OuterRef('pk')"
        if relation.many_to_one:
            other, name = self.pick([(other, "pk"), (model, relation.name)])
            link = f"{name}=OuterRef({relation.name!r})"
        if self.rng.random() < 0.15:
            link = "size=OuterRef('size')"
        more = self.maybe(lambda: f".filter({self.condition(other, depth)})")
        return other, f"{other.__name__}.objects.filter({link}){more}"

    def scalar(self, model, depth):
        other, rows = self.correlated(model, depth)
        return self.one_of(
            lambda: f"Subquery({rows}.order_by({self.number(other, depth)}, 'size').values('size')[:1])",
            lambda: f"Subquery({rows}.values(v=F({self.path(other)!r})).order_by('-v')[:1])",
            lambda: (
                f"Subquery({rows}.order_by().values(o=Value(1)).annotate(v={self.total(other)}).values('v'))"
            ),
        )

    def number(self, model, depth):
        column = lambda: f"F({self.path(model)!r})"
        if not depth:
            return column()
        return self.one_of(
            column,
            lambda: f"({self.number(model, depth - 1)} + {column()})",
            lambda: f"Coalesce({self.number(model, depth - 1)}, {self.key()})",
            lambda: f"Length({self.path(model, models.CharField)!r})",
            lambda: f"ExtractMinute({self.path(model, models.DateTimeField)!r})",
            lambda: f"Cast(KT('{self.path(model, models.JSONField)}__x'), IntegerField())",
            lambda: f"Case(When({self.condition(model, depth - 1)}, then={column()}), default=0)",
            lambda: self.scalar(model, depth - 1),
            lambda: self.scalar(model, depth - 1),
        )

    def total(self, model):
        only = self.maybe(lambda: f", filter={self.condition(model, 0)}", 0.25)
        return self.one_of(
            lambda: f"Count({self.pick(relations(model)).name!r}, distinct={self.pick([True, False])}{only})",
            lambda: f"{self.pick(['Sum', 'Max', 'Min'])}({self.path(model)!r}{only})",
        )

    def window(self, model):
        function = self.pick(["Rank()", "DenseRank()", "Sum('size')"])
        part = self.pick(["name", *(each.name for each in keys_of(model))])
        return f"Window({function}, partition_by={part!r}, order_by={self.path(model)!r})"

    def rows(self, model, depth):
        start = f"{model.__name__}.objects.all()"
        if self.rng.random() < 0.6:
            start = f"{model.__name__}.objects.filter({self.pin(model)})"
        owners = [each.remote_field for each in relations(model) if each.many_to_one or each.many_to_many]
        if owners and model is not Gadget and self.rng.random() < 0.2:
            owner = self.pick(owners)
            start = f"{owner.model.__name__}(pk={self.key()}).{owner.name}.all()"
        method = self.pick(["filter", "filter", "exclude"])
        return start + self.maybe(lambda: f".{method}({self.condition(model, depth)})", 0.6)

    def with_a_number(self, model):
        """Return calls that name a number `n`."""
        relation, method = self.pick(relations(model)), self.pick(["annotate", "annotate", "alias"])
        test = f"Q({relation.name}__size__gt={self.key()})"
        calls = self.one_of(
            lambda: f".{method}(n={self.number(model, 2)})",
            lambda: f".{method}(n={self.number(model, 2)})",
            lambda: f".{method}(n={self.total(model)})",
            lambda: f".annotate(n={self.window(model)})",
            lambda: f".annotate(r=FilteredRelation({relation.name!r}, condition={test}), n=F('r__size'))",
        )
        return calls + self.maybe(lambda: f".filter(n__{self.pick(['gt', 'lte'])}={self.key()})", 0.3)

    def prefetch(self, model):
        relation = self.pick(relations(model))
        other, is_many = relation.related_model, relation.one_to_many or relation.many_to_many
        rows = f"{other.__name__}.objects" + self.maybe(lambda: f".filter({self.condition(other, 1)})")
        rows += ".order_by('size', 'pk')" + self.maybe(lambda: "[:2]", 0.3 * is_many)
        if model is Product and self.rng.random() < 0.3:
            return ".prefetch_related('topics', Prefetch('labels', Label.objects.order_by('pk')))"
        return f".prefetch_related(Prefetch({relation.name!r}, {rows}, to_attr='found'))"

    def instances(self, model):
        rows, order = self.rows(model, 2), "'pk'"
        if self.rng.random() < 0.6:
            rows, order = rows + self.with_a_number(model), self.pick(["'pk', 'n'", "'-n', 'pk'"])
        elif self.rng.random() < 0.5:
            order = f"{self.number(model, 1)}, 'pk'"
        joined = [each.name for each in relations(model) if each.many_to_one or each.one_to_one]
        rows += self.one_of(
            lambda: "",
            lambda: ".distinct()",
            lambda: ".only('name')",
            lambda: self.prefetch(model),
            lambda: self.prefetch(model),
            lambda: f".select_related({self.pick(joined or [None])!r})",
        )
        return self.listed(f"{rows}.order_by({order})")

    def listed(self, rows):
        return self.pick(
            [
                f"list({rows})",
                f"list({rows})",
                f"list({rows}[1:3])",
                f"{rows}.first()",
                f"list({rows}.iterator(2000))",
            ]
        )

    def values(self, model):
        rows, name = (
            self.rows(model, 1),
            self.path(model, models.IntegerField | models.CharField | models.ForeignKey),
        )
        method = self.pick(["values", "values_list"])
        rows += self.one_of(
            lambda: f".annotate(n={self.number(model, 2)}).{method}({name!r}, 'n')",
            lambda: f".annotate(n={self.number(model, 0)}).{method}({name!r}, 'n').distinct()",
            lambda: f".{method}({name!r}).annotate(n={self.total(model)})",
            lambda: f"{self.with_a_number(model).replace('.alias(', '.annotate(')}.{method}({name!r}, 'n')",
            lambda: f".{method}({name!r}).annotate(n={self.total(model)}).filter(n__gt=1)",
        )
        return self.listed(f"{rows}.order_by('n', F({name!r}))")

    def combined(self, model):
        other, method = self.pick(MODELS), self.pick(["union", "union", "intersection", "difference"])
        first, second = (f"{self.rows(each, 1)}.order_by()" for each in (model, other))
        again = f"{self.rows(model, 1)}.order_by()"
        pairs = f"{first}.values_list('name', 'size').{method}({second}.values_list('name', 'size'))"
        return self.one_of(
            lambda: self.listed(f"{pairs}.order_by('name', 'size')"),
            lambda: f"{pairs}.count()",
            lambda: self.listed(f"{first}.union({again}, all={self.pick([True, False])}).order_by('id')"),
            lambda: self.listed(f"({first} {self.pick('|&')} {again}).order_by('pk')"),
        )

    def summary(self, model):
        rows = self.rows(model, 2)
        return self.one_of(
            lambda: f"{rows}{self.maybe(lambda: '.distinct()')}.count()",
            lambda: f"{rows}{self.maybe(lambda: '[1:]')}.exists()",
            lambda: f"{rows}.order_by().values(o=Value(1)).annotate(n={self.total(model)})[0]",
            lambda: f"sorted({rows}.values_list()[:900], key=repr)",
            lambda: f"{rows}{self.with_a_number(model)}.count()",
            lambda: f"{rows}.aggregate(a={self.total(model)}, b=Max({self.number(model, 1)}))",
            lambda: f"{rows}.annotate(n={self.total(model)}).aggregate(Sum('n'))",
            lambda: f"{rows}.order_by('size', 'pk')[:2].aggregate(Sum('size'))",
            lambda: f"{rows}.get({self.condition(model, 0)})",
            lambda: f"list({rows}.dates({self.path(model, models.DateTimeField)!r}, 'day'))",
            lambda: f"list({rows}.datetimes({self.path(model, models.DateTimeField)!r}, 'minute'))",
        )

    def current(self, model):
        rows = f"{model.__name__}.objects.filter({self.maybe(lambda: self.pin(model))})"
        return self.listed(f"{rows}.filter({self.on_the_clock(model)}).order_by('pk')")

    def links(self, _):
        name, other = self.rng.sample(["product", "topic"], 2)
        return self.pick(
            [
                f"sorted(Link.objects.filter({name}={self.key()}).values_list('{other}', '{other}__name'))",
                f"Product.objects.filter(labels__text={self.word()}).count()",
                f"Product.objects.exclude(labels__text={self.word()}).count()",
                f"[each.subject for each in Label.objects.filter(text={self.word()}).order_by('pk')]",
            ]
        )

    def with_other_values(self, read):
        """Return the same calls with other keys, a few of which fit no column."""
        keys = [*KEYS, *KEYS, *KEYS, 0, 2**70]
        return Call(re.sub(r"(?<=[=\[ ])[1-3](?=[,)\]])", lambda _: str(self.pick(keys)), read))

    def read(self):
        kinds = [self.instances] * 6 + [self.summary] * 4 + [self.values] * 3 + [self.combined] * 2
        return Call(
            self.pick([*kinds, self.current, self.current, self.links])(self.pick([Product, Offer, *MODELS]))
        )


class Writes(Choices):
    def row(self, model, pk):
        values = ", ".join(
            f"{each.attname}={self.value(each)}" for each in columns(model) if each.name != "id"
        )
        return f"{model.__name__}(pk={pk}, {values})"

    def link(self):
        product = f"Product(pk={self.key()})"
        return self.pick(
            [
                f"{product}.topics.{self.pick(['add', 'add', 'remove'])}({self.key()})",
                f"{product}.topics.set({self.rng.sample(KEYS, 2)})",
                f"Topic(pk={self.key()}).products.clear()",
                f"{product}.labels.create(text={self.word()})",
                f"{product}.labels.all().delete()",
            ]
        )

    def write(self):
        """Most change one column of one row, as those lock the fewest generations."""
        model, pk = self.pick([Product, Product, Offer, Offer, *MODELS]), self.key()
        pk += self.pick([0, len(KEYS)]) if model in (Product, Offer) else 0
        name, field = model.__name__, self.pick(columns(model) + keys_of(model))
        change, one = f"{field.attname}={self.value(field)}", f"{name}.objects.filter(pk={pk})"
        return Call(
            self.one_of(
                *[lambda: f"{one}.update({change})"] * 4,
                *[lambda: f"edit({name}, {pk}, {change})"] * 4,
                *[self.link] * 2,
                lambda: f"replace({self.row(Product, self.key())})",
                *[lambda: f"{self.row(model, self.rng.randrange(1, 9))}.save()"] * 2,
                lambda: f"{name}.objects.filter(size={self.key()}).update({change})",
                lambda: f"{name}.objects.bulk_update([{self.row(model, pk)}], [{field.name!r}])",
                lambda: f"Offer.objects.bulk_create([{self.row(Offer, self.rng.randrange(5, 30))}])",
                lambda: f"{name}.objects.filter(pk={self.rng.randrange(1, 9)}).delete()",
                lambda: f"sql('UPDATE nested_offer SET shop_id = %s WHERE id = %s', {self.key()}, {pk})",
            )
        )

    @transaction.atomic
    def populate(self):
        for model in (Shop, Topic):
            model.objects.bulk_create(Call(self.row(model, pk))() for pk in KEYS)
        products = [Call(self.row(Gadget if pk % 2 else Product, pk))() for pk in range(1, 7)]
        for product in products:
            product.id, product.parent_id = product.pk, None if product.pk < 3 else self.pick([1, 2])
            product.save()
            product.topics.add(*self.rng.sample(KEYS, product.pk % 3))
        Offer.objects.bulk_create(Call(self.row(Offer, pk))() for pk in range(1, 9))
