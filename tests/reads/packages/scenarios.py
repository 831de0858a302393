"""For each package: its reads, and the writes between which they are made."""

import pickle

from django.db.models import Count, F, Sum
from django.utils import translation
from djmoney.money import Money
from safedelete import HARD_DELETE

from tests.reads.packages import models
from tests.reads.packages.models import Animal, Cat, Fare, Page, Post, Thread


def revived(queryset):
    return pickle.loads(pickle.dumps(queryset))


def safedelete():
    reads = [
        lambda: Post.objects.get(pk=1),
        lambda: Post.all_objects.get(pk=1).thread_id,
        lambda: list(Post.objects.order_by("pk")[:2]),
        lambda: list(Post.deleted_objects.order_by("pk").values_list("pk")),
        lambda: list(Thread(pk=1).posts.order_by("pk")),
        lambda: (Post.objects.count(), Post.objects.filter(pk=1).exists()),
        lambda: Thread.objects.filter(posts__in=Post.objects.filter(pk=1)).count(),
        lambda: [len(each.posts.all()) for each in Thread.objects.prefetch_related("posts")],
        lambda: revived(Post.objects.all()).filter(pk__lt=3).count(),
    ]
    return reads, [
        lambda: [Thread.objects.create(pk=1).posts.create(pk=1), Post.objects.create(pk=2, thread_id=1)],
        lambda: Post.objects.get(pk=1).delete(),
        lambda: Post.deleted_objects.all().undelete(),
        lambda: Thread.objects.all().delete(),
        lambda: Post.all_objects.get(pk=2).delete(HARD_DELETE),
    ]


def modeltranslation():
    reads = [
        lambda: Page.objects.get(pk=1).title,
        lambda: Page.objects.get(title="Haus").pk,
        lambda: [each.title for each in Page.objects.order_by("title")],
        lambda: list(Page.objects.order_by("pk").values_list("title", flat=True)),
        lambda: list(Page.objects.annotate(heading=F("title")).order_by("pk").values("heading")),
        lambda: Page.objects.select_related("parent").get(pk=2).parent.title,
        lambda: Page.objects.filter(parent__title="Haus").count(),
        lambda: [each.pk for each in revived(Page.objects.all()).titled("Haus")],
    ]
    return [translation.override(code)(read) for read in reads for code in ("en", "de")], [
        lambda: Page.objects.bulk_create(
            [Page(pk=1, title_en="House", title_de="Haus"), Page(pk=2, title_en="Garden", parent_id=1)]
        ),
        translation.override("de")(lambda: Page.objects.filter(pk=2).update(title="Zaun")),
        lambda: Page.objects.filter(pk=1).update(title="Haus", title_de="Heim"),
    ]


def money():
    reads = [
        lambda: Fare.objects.get(pk=1).price,
        lambda: Fare.objects.get(price=Money(5, "USD")).pk,
        lambda: [each.price for each in Fare.objects.filter(price__gte=Money(5, "EUR")).order_by("pk")],
        lambda: Fare.objects.exclude(price=Money(5, "EUR")).count(),
        lambda: Fare.objects.get_or_create(pk=1, defaults={"price": Money(1, "EUR")})[0].price,
        lambda: Fare.objects.get_or_create(price=Money(7, "USD"))[0].price,
        lambda: Fare.objects.aggregate(Sum("price")),
    ]
    prices = [Money(5, "EUR"), Money(5, "USD"), Money(7, "EUR"), Money(7, "USD")]
    return reads, [
        lambda: [Fare.objects.create(pk=pk, price=price) for pk, price in enumerate(prices, 1)],
        lambda: Fare.objects.filter(pk=1).update(price=Money(5, "GBP")),
        lambda: Fare.objects.filter(pk=2).update(price=F("price") + Money(1, "USD")),
    ]


def polymorphic():
    reads = [
        lambda: Animal.objects.get(pk=1),
        lambda: list(Animal.objects.order_by("pk")),
        lambda: list(Animal.objects.non_polymorphic().order_by("pk")),
        lambda: Animal.objects.instance_of(Cat).count(),
        lambda: list(Animal.objects.filter(Cat___lives__lt=9)),
        lambda: list(Animal.objects.annotate(cats=Count("cat")).order_by("pk")),
        lambda: list(revived(Animal.objects.all()).order_by("-pk")),
    ]
    return reads, [
        lambda: [Cat.objects.create(id=1, name="Tom"), Animal.objects.create(pk=2, name="Jerry")],
        lambda: Cat.objects.update(lives=8),
        lambda: Animal.objects.filter(pk=1).update(name="Felix"),
        lambda: Cat.objects.get().delete(),
    ]


def psqlextra():
    tallies = models.Tally.objects
    reads = [
        lambda: tallies.get(pk=1),
        lambda: tallies.get(name="a"),
        lambda: list(tallies.annotate(name=F("count") + 1).order_by("pk").values("name")),
        lambda: tallies.order_by("pk")[:5].aggregate(Sum("count")),
        lambda: revived(tallies.all()).filter(count__gt=1).count(),
    ]
    return reads, [
        lambda: tallies.upsert(["name"], {"name": "a", "count": 1}),
        lambda: tallies.upsert_and_get(["name"], {"name": "a", "count": 2}),
        lambda: tallies.bulk_upsert(["name"], [{"name": "a", "count": 3}, {"name": "b", "count": 4}]),
        lambda: tallies.filter(name="a").update(count=0),
        lambda: tallies.filter(name="a").delete(),
        tallies.truncate,
    ]
