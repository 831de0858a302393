# Django's admin classes are generic only to the type checker; they can't be subscripted at run time.
# mypy: disable-error-code="type-arg"

from typing import Any

from django import forms
from django.contrib import admin
from django.db import models
from django.http import HttpRequest

from shop.models import Category, Offer, Order, Product, Review


@admin.register(Category)
class CategoryAdmin(admin.ModelAdmin):
    list_display = ["name", "slug"]
    prepopulated_fields = {"slug": ["name"]}


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "category", "price", "stock", "active"]
    list_filter = ["active", "category"]
    search_fields = ["name"]
    prepopulated_fields = {"slug": ["name"]}

    def formfield_for_dbfield(self, db_field: models.Field, request: HttpRequest, **kwargs: Any) -> Any:
        # The form remembers what it showed, so a sale or an edit made meanwhile doesn't look like its own.
        return super().formfield_for_dbfield(db_field, request, show_hidden_initial=True, **kwargs)

    def save_model(self, request: HttpRequest, obj: Product, form: forms.ModelForm, change: bool) -> None:
        # Saving every field would write those old values back.
        obj.save(update_fields=form.changed_data if change else None)


@admin.register(Offer)
class OfferAdmin(admin.ModelAdmin):
    list_display = ["__str__", "product", "ends_at"]
    autocomplete_fields = ["product"]


@admin.register(Review)
class ReviewAdmin(admin.ModelAdmin):
    list_display = ["__str__", "product", "rating", "text"]
    autocomplete_fields = ["product"]


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["__str__", "product", "price", "placed_at"]
    readonly_fields = ["product", "price", "placed_at"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False  # only a sale makes an order, since it takes from the stock too
