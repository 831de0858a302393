"""Ordinary Django views: nothing here knows about the cache."""

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from shop.models import Category, Product, SoldOut

PAGE_SIZE = 20


def listing(request: HttpRequest, slug: str | None = None) -> HttpResponse:
    # Sold-out products stay listed. A listing that filtered on stock would be rebuilt after every order.
    products = Product.objects.filter(active=True).select_related("category")
    category = get_object_or_404(Category, slug=slug) if slug else None
    if category:
        products = products.filter(category=category)
    page = Paginator(products, PAGE_SIZE).get_page(request.GET.get("page"))
    context = {"categories": Category.objects.all(), "category": category, "page": page}
    return render(request, "shop/listing.html", context)


def product(request: HttpRequest, **lookup: int | str) -> HttpResponse:
    product = get_object_or_404(Product.objects.select_related("category"), active=True, **lookup)
    return render(request, "shop/product.html", {"product": product})


@require_POST
def buy(request: HttpRequest, pk: int) -> HttpResponse:
    product = get_object_or_404(Product, pk=pk, active=True)
    try:
        order = product.sell()
    except SoldOut:
        messages.error(request, f"Sorry, {product} is sold out.")
    else:
        messages.success(request, f"Thank you. Your order number is {order.pk}.")
    return redirect(product)
