"""For each package: its reads, and the writes between which they are made."""

import pickle

from django.db.models import Count, F, Sum
from django.utils import translation
from django_cte import CTE, with_cte
from djmoney.money import Money
from safedelete import HARD_DELETE

from tests.reads.packages import models
from tests.reads.packages.models import Animal, Cat, Fare, Grant, Node, Page, Photo, Post, Release, Thread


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


def tree_queries():
    reads = [
        lambda: list(Node(pk=1).descendants().filter(grant__user="ann")),
        lambda: list(Node.objects.with_tree_fields()[:3]),
        lambda: Node.objects.get(pk=2).ancestors().count(),
    ]
    return reads, [
        lambda: [
            Node.objects.create(pk=pk, parent_id=up, rank=-pk) for pk, up in enumerate([None, 1, 1, 2], 1)
        ],
        lambda: Grant.objects.create(pk=1, node_id=4, user="ann"),
        lambda: Grant.objects.all().delete(),
        lambda: Node.objects.filter(pk=2).update(parent=3),
    ]


def cte():
    def busiest():
        counts = CTE(Grant.objects.values("user").annotate(n=Count("pk")), name="counts")
        return with_cte(counts, select=counts.join(Grant, user=counts.col.user).annotate(n=counts.col.n))

    def granted():
        users = CTE(Grant.objects.filter(user="bob").values("node_id"), name="users")
        return with_cte(users, select=Node).filter(pk__in=users.queryset().values("node_id"))

    reads = [lambda: list(busiest().filter(n__gt=1).order_by("pk")), lambda: list(granted())]
    return [*reads, lambda: granted().count()], [
        lambda: Node.objects.create(pk=11),
        lambda: [Grant.objects.create(pk=pk, node_id=11, user="bob") for pk in (11, 12)],
        lambda: Grant.objects.filter(pk__in=[11, 12]).update(user="eve"),
    ]


def queryable_properties():
    reads = [
        lambda: Release.objects.get(pk=1),
        lambda: list(Release.objects.filter(next_major=2)),
        lambda: [each.next_major for each in Release.objects.select_properties("next_major")],
    ]
    return reads, [lambda: Release.objects.create(pk=1, major=1), lambda: Release.objects.update(major=2)]


def taggit():
    def names(photo):
        return sorted(tag.name for tag in photo.tags.all())

    reads = [
        lambda: list(Photo.objects.filter(tags__name="sea").order_by("pk")),
        lambda: Photo.objects.filter(tags__name__in=["sea", "sky"]).distinct().count(),
        lambda: [names(each) for each in Photo.objects.prefetch_related("tags").order_by("pk")],
        lambda: names(Photo(pk=1)),
    ]
    links = Photo.tags.through.objects
    return reads, [
        lambda: [Photo.objects.create(pk=pk).tags.add("sea") for pk in (1, 2)],
        lambda: Photo(pk=1).tags.add("sky"),
        lambda: Photo(pk=2).tags.remove("sea"),
        lambda: links.filter(tag__name="sky").update(object_id=2),
        lambda: links.filter(object_id=1).update(content_type=links.first().content_type_id - 1),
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
