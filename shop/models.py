from django.core.validators import MinValueValidator
from django.db import models, transaction
from django.db.models import F
from django.urls import reverse

from cacheguard import GuardedManager


class SoldOut(Exception):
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

    @transaction.atomic
    def sell(self) -> "Order":
        # The database checks and decrements in one statement. Any stock that was read before, cached or
        # not, may have been sold since.
        if not Product.objects.filter(pk=self.pk, stock__gt=0).update(stock=F("stock") - 1):
            raise SoldOut
        return Order.objects.create(product=self, price=self.price)


class Order(models.Model):
    """Written often and seldom read, so it keeps Django's own manager."""

    product = models.ForeignKey(Product, models.PROTECT, related_name="orders")
    price = models.DecimalField(max_digits=8, decimal_places=2)
    placed_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Order {self.pk}"
