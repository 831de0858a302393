"""What the shoppers do."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from django.contrib.auth.models import User
from django.test import Client
from oscar.core.loading import get_model

from bench.journeys.measuring import Step

Product, Category = get_model("catalogue", "Product"), get_model("catalogue", "Category")
ADDRESS = {
    "first_name": "A",
    "last_name": "B",
    "line1": "1 Road",
    "line4": "York",
    "postcode": "N1 9GU",
    "country": "GB",
}

# What differs between two renderings of one page.
VOLATILE = re.compile(r'csrfmiddlewaretoken" value="\w+|<meta name="created"[^>]*')


def request(client: Client, path: str, data: Mapping[str, object] | None = None, status: int = 200) -> str:
    response = client.get(path) if data is None else client.post(path, data)
    assert response.status_code == status, (path, response.status_code, response.headers.get("Location"))
    return response.headers.get("Location", "") + response.content.decode()


def edit(pk: int, n: int) -> str:
    product = Product.objects.get(pk=pk)
    product.title = f"Product {pk}, edition {n}"
    product.save()
    if record := product.stockrecords.first():
        record.price += 1
        record.save()
    return str(product.title)


class Journey:
    def __init__(self, browser: Callable[[], Client] = Client) -> None:
        self.guests, self.members = [browser() for _ in range(4)], [browser() for _ in range(4)]
        for client, user in zip(self.members, User.objects.order_by("pk"), strict=False):
            client.force_login(user)
        popular = list(Product.objects.filter(parent=None).order_by("pk")[:40])
        self.products = [(each.pk, each.get_absolute_url()) for each in popular]
        self.buyable = [each.pk for each in popular if each.is_standalone]
        self.categories = [each.get_absolute_url() for each in Category.objects.order_by("path")[:6]]
        for n, client in enumerate([*self.members, self.guests[1]] * 2):  # a member's basket has two lines
            self.add(client, self.buyable[n])[1]()

    def add(self, client: Client, pk: int) -> Step:
        return "add", partial(request, client, f"/basket/add/{pk}/", {"quantity": 1}, 302)

    def checkout(self, client: Client, pk: int) -> Iterator[Step]:
        yield self.add(client, pk)
        yield "checkout", partial(request, client, "/checkout/shipping-address/", ADDRESS, 302)
        yield "checkout", partial(request, client, "/checkout/shipping-method/", None, 302)
        yield "checkout", partial(request, client, "/checkout/preview/")
        yield "order", partial(request, client, "/checkout/preview/", {"action": "place_order"}, 302)
        yield "checkout", partial(request, client, "/checkout/thank-you/")

    def pages(self, kinds: Collection[str]) -> Iterator[Step]:
        """The warm phase's pages, for a guest with no basket and for a member with one."""
        paths = {
            "catalogue": "/catalogue/",
            "category": self.categories[1],
            "product": self.products[6][1],
            "variants": self.products[5][1],
            "basket": "/basket/",
        }
        for who, client in (("guest", self.guests[0]), ("member", self.members[0])):
            for name, path in paths.items():
                if name in kinds and (who, name) != ("guest", "basket"):
                    yield f"{who} {name}", partial(request, client, path)

    def new_url(self, number: int) -> Step:
        """A page that can never be reused, as from a link in an advertisement."""
        return "category", partial(request, self.guests[0], f"{self.categories[1]}?click={number}")

    def warm_up(self) -> None:
        for path in ("/catalogue/", *self.categories, *(path for _, path in self.products)):
            request(self.guests[3], path)
        for client in self.guests + self.members:
            request(client, "/basket/")

    def mixed(self, count: int) -> list[Step]:
        """In each 100 steps: three additions to a basket, one order and one edit. Two guests never buy."""
        steps: list[Step] = []
        rng, weights = random.Random(2), [1 / (rank + 2) for rank in range(40)]
        while len(steps) < count:
            buyers = rng.choices(self.members + self.guests[1:3], k=2)
            hundred = [[self.add(client, rng.choice(self.buyable))] for client in buyers]
            hundred.append(list(self.checkout(rng.choice(self.members), rng.choice(self.buyable))))
            hundred.append([("edit", partial(edit, rng.choice(self.products[:12])[0], len(steps)))])
            for name in rng.choices(["product", "category", "catalogue", "basket"], [55, 28, 9, 8], k=91):
                path = {
                    "product": rng.choices(self.products, weights)[0][1],
                    "category": rng.choice(self.categories),
                }
                client = rng.choice(self.guests + self.members)
                hundred.append([(name, partial(request, client, path.get(name, f"/{name}/")))])
            rng.shuffle(hundred)
            steps += [step for visit in hundred for step in visit]
        return steps
