import random
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.db import transaction
from django.utils import timezone
from django.utils.text import slugify

from shop.models import Category, Offer, Product, Review

GOODS = {
    "Desk": ["Notebook", "Pen Tray", "Bookend", "Letter Rack", "Clipboard"],
    "Garden": ["Planter", "Trowel", "Watering Can", "Bird Feeder", "Seed Box"],
    "Kitchen": ["Kettle", "Mixing Bowl", "Pepper Mill", "Teapot", "Bread Bin"],
    "Lighting": ["Desk Lamp", "Lantern", "Pendant", "Candlestick", "Wall Light"],
    "Living": ["Stool", "Mirror", "Clock", "Vase", "Side Table"],
    "Travel": ["Flask", "Compass", "Lunch Box", "Camp Mug", "Trunk"],
}
STYLES = ["Alpine", "Atlas", "Birch", "Coastal", "Dune", "Ember", "Fjord", "Harbor", "Meadow", "Summit"]
FINISHES = ["Amber", "Brass", "Chalk", "Copper", "Indigo", "Moss", "Oak", "Slate", "Steel", "Walnut"]
OPINIONS = {2: "Smaller than it looks.", 3: "It does the job.", 4: "Well made.", 5: "I use it every day."}


class Command(BaseCommand):
    help = "Fill an empty shop with made-up products, reviews and offers."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--products", type=int, default=10_000)

    @transaction.atomic
    def handle(self, *, products: int, **options: Any) -> None:
        if Product.objects.exists():
            self.stdout.write("The shop has products already.")
            return
        created = Product.objects.bulk_create(make_products(products), batch_size=1000)
        Review.objects.bulk_create(make_reviews(created), batch_size=1000)
        Offer.objects.bulk_create(make_offers(created), batch_size=1000)
        self.stdout.write(f"Seeded {len(created):,} products.")


def make_products(count: int) -> Iterator[Product]:
    categories = {
        name: Category.objects.get_or_create(slug=slugify(name), defaults={"name": name})[0] for name in GOODS
    }
    dice = random.Random(0)  # the same shop every time
    for number in range(1, count + 1):
        category = dice.choice(list(GOODS))
        style, finish, good = dice.choice(STYLES), dice.choice(FINISHES), dice.choice(GOODS[category])
        name = f"{style} {number} {good}"
        yield Product(
            category=categories[category],
            name=name,
            slug=slugify(name),
            description=f"The {good.lower()} from our {style} range, in {finish.lower()}. Made to last.",
            price=dice.randrange(5, 200) - Decimal("0.01"),
            stock=dice.randrange(1, 100),
        )


def make_reviews(products: list[Product]) -> Iterator[Review]:
    dice = random.Random(0)
    for product in products:
        for rating in dice.choices(list(OPINIONS), weights=[1, 2, 4, 4], k=dice.randrange(4)):
            yield Review(product=product, rating=rating, text=OPINIONS[rating])


def make_offers(products: list[Product]) -> Iterator[Offer]:
    dice, now = random.Random(0), timezone.now().replace(second=0, microsecond=0)
    for product in products[20::7]:
        ends_at = now + timedelta(minutes=dice.randrange(5, 30 * 24 * 60))
        yield Offer(product=product, percent_off=dice.choice([10, 20, 30]), ends_at=ends_at)
