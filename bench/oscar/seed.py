"""500 products (100 with three variants) in 20 categories, with reviews, two offers and five users."""

import random
from decimal import Decimal
from typing import Any

from django.apps import apps
from django.core.management import call_command
from django.db import transaction
from oscar.core.loading import get_model


def make(label: str, **fields: object) -> Any:
    return apps.get_model(label).objects.create(**fields)


def migrate() -> None:
    call_command("migrate", verbosity=0)


def seed() -> None:
    migrate()
    _fill()


@transaction.atomic
def _fill() -> None:
    rng, categories = random.Random(1), get_model("catalogue", "Category").objects
    make("address.Country", iso_3166_1_a2="GB", printable_name="UK", name="UK", is_shipping_country=True)
    users = [
        make("auth.User", username=f"user{n}", email=f"user{n}@example.com", is_staff=n == 4)
        for n in range(5)
    ]
    roots = [categories.add_root({"name": f"Department {n}"}) for n in range(4)]
    leaves = [
        categories.add_child(root, {"name": f"Aisle {root.pk}-{n}"}) for root in roots for n in range(4)
    ]
    partner, kind = make("partner.Partner", name="Warehouse"), make("catalogue.ProductClass", name="Goods")
    group = make("catalogue.AttributeOptionGroup", name="Size")
    sizes = [make("catalogue.AttributeOption", group=group, option=size) for size in "SML"]
    size = kind.attributes.create(name="Size", code="size", type="option", option_group=group)
    texts = [
        kind.attributes.create(name=code, code=code, type="text") for code in ("brand", "colour", "material")
    ]
    for n in range(500):
        structure = "standalone" if n % 5 else "parent"
        product = kind.products.create(
            title=f"Product {n}", upc=f"P{n}", structure=structure, description="Good. " * 60
        )
        product.categories.add(leaves[n % 16])
        product.images.create(original="photo.jpg")
        for attribute in texts:
            product.attribute_values.create(
                attribute=attribute, value_text=f"{attribute.code} {rng.randrange(9)}"
            )
        for option in sizes if product.is_parent else [None]:
            item = product
            if option:
                item = product.children.create(
                    title=f"Product {n} {option}", upc=f"P{n}{option}", structure="child"
                )
                item.attribute_values.create(attribute=size, value_option=option)
            price = Decimal(rng.randrange(500, 9000)) / 100
            item.stockrecords.create(partner=partner, partner_sku=item.upc, price=price, num_in_stock=100)
        for user in users[: n % 4]:
            product.reviews.create(user=user, score=rng.randint(1, 5), title="Review", body="Fine.", status=1)
        if n > 3 and n % 3 == 0:
            product.primary_recommendations.create(recommendation=kind.products.get(upc=f"P{n - 2}"))
    _make_offers(roots[0])


def _make_offers(department: object) -> None:
    everything, sale = (
        make("offer.Range", name="All", includes_all_products=True),
        make("offer.Range", name="Sale"),
    )
    sale.included_categories.add(department)
    for scope, count, percent in ((sale, 1, 15), (everything, 3, 5)):
        condition = make("offer.Condition", range=scope, type="Count", value=count)
        benefit = make("offer.Benefit", range=scope, type="Percentage", value=percent)
        make(
            "offer.ConditionalOffer",
            name=f"{percent}% off",
            condition=condition,
            benefit=benefit,
            priority=percent,
        )
