from decimal import Decimal
from uuid import UUID

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, transaction
from django.db.models import Avg, Count, F
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from cacheguard import GuardedManager, computed


class NotSold(Exception):
    """The message is for the customer."""


class SoldOut(NotSold):
    pass


class PriceChanged(NotSold):
    pass


class AlreadyOrdered(NotSold):
    pass


class Category(models.Model):
    name = models.CharField(max_length=100)
    slug = models.SlugField(unique=True)

    objects = GuardedManager(queries=True)

    class Meta:
        ordering = ["name", "id"]
        verbose_name_plural = "categories"

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("category", args=[self.slug])


class Product(models.Model):
    category = models.ForeignKey(Category, models.PROTECT, related_name="products")
    name = models.CharField(max_length=100)
    slug = models.SlugField(max_length=120, unique=True)
    description = models.TextField(blank=True)
    price = models.DecimalField(max_digits=8, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField(default=0)
    active = models.BooleanField(default=True, help_text="Switch off to take the product out of the shop.")

    objects = GuardedManager(queries=True)

    class Meta:
        # Ends in a unique column, so that equal names fall on the same page every time.
        ordering = ["name", "id"]
        indexes = [models.Index(fields=["name", "id"], name="shop_product_listing")]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("product-by-slug", args=[self.slug])

    @cached_property
    def running_offers(self) -> "list[Offer]":
        """Return the offers that have not ended, the best first. The listing prefetches them."""
        return list(self.offers.filter(ends_at__gt=timezone.now()))

    @property
    def current_price(self) -> Decimal:
        percent_off = self.running_offers[0].percent_off if self.running_offers else 0
        return round(self.price * (100 - percent_off) / 100, 2)

    @computed
    def ratings(self) -> dict[str, float | None]:
        return self.reviews.aggregate(average=Avg("rating"), count=Count("*"))

    @transaction.atomic
    def sell(self, shown_price: Decimal | None = None, token: UUID | None = None) -> "Order":
        """Sell one at the price that the customer saw. Each `token` is good for one order."""
        # The database checks and decrements in one statement. Any stock that was read before, cached or
        # not, may have been sold since. The row's lock also makes a double click wait for the first click.
        rows = Product.objects.filter(pk=self.pk)
        in_stock = rows.filter(stock__gt=0).update(stock=F("stock") - 1)
        if token and Order.objects.filter(token=token).exists():
            raise AlreadyOrdered("You had placed this order already, so nothing more was bought.")
        if not in_stock:
            raise SoldOut(f"Sorry, {self} is sold out.")
        price = rows.get().current_price
        if shown_price not in (None, price):
            raise PriceChanged(f"The price has changed from ${shown_price} to ${price}. Nothing was ordered.")
        return Order.objects.create(product=self, price=price, token=token)


class Offer(models.Model):
    """Nothing is written when an offer ends, and its cached price still ends at that instant."""

    product = models.ForeignKey(Product, models.CASCADE, related_name="offers")
    percent_off = models.PositiveSmallIntegerField(validators=[MinValueValidator(1), MaxValueValidator(99)])
    ends_at = models.DateTimeField()

    objects = GuardedManager(queries=True)

    class Meta:
        ordering = ["-percent_off", "id"]

    def __str__(self) -> str:
        return f"{self.percent_off}% off"


class Review(models.Model):
    product = models.ForeignKey(Product, models.CASCADE, related_name="reviews")
    rating = models.PositiveSmallIntegerField(choices=[(stars, "★" * stars) for stars in range(1, 6)])
    text = models.CharField(max_length=200, blank=True)
    token = models.UUIDField(null=True, unique=True, editable=False)

    objects = GuardedManager(queries=True)

    def __str__(self) -> str:
        return f"Review {self.pk}"


class Order(models.Model):
    """Written often and seldom read, so it keeps Django's own manager."""

    product = models.ForeignKey(Product, models.PROTECT, related_name="orders")
    price = models.DecimalField(max_digits=8, decimal_places=2)
    placed_at = models.DateTimeField(auto_now_add=True)
    token = models.UUIDField(null=True, unique=True, editable=False)

    def __str__(self) -> str:
        return f"Order {self.pk}"
