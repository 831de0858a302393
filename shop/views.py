"""Ordinary Django views: nothing here knows about the cache."""

from collections.abc import Callable
from functools import wraps
from uuid import uuid4

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import Avg, Count, OuterRef, Prefetch, Subquery
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from shop.forms import BuyForm, ReviewForm
from shop.models import Category, NotSold, Offer, Product, Review

PAGE_SIZE = 20
REVIEWS_SHOWN = 5


def with_not_found_page(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Show the shop's own page for a 404. Under DEBUG, Django would show its technical one."""

    @wraps(view)
    def wrapper(request: HttpRequest, **kwargs: int | str) -> HttpResponse:
        try:
            return view(request, **kwargs)
        except Http404:
            return render(request, "shop/not_found.html", status=404)

    return wrapper


@with_not_found_page
def listing(request: HttpRequest, slug: str | None = None) -> HttpResponse:
    reviews = Review.objects.filter(product=OuterRef("pk")).values("product")
    offers = Offer.objects.filter(ends_at__gt=timezone.now())
    # Sold-out products stay listed. A listing that filtered on stock would be rebuilt after every order.
    products = (
        Product.objects.filter(active=True)
        .select_related("category")
        .annotate(rating=Subquery(reviews.annotate(average=Avg("rating")).values("average")))
        .prefetch_related(Prefetch("offers", offers, to_attr="running_offers"))  # type: ignore[no-redef]
    )
    category = get_object_or_404(Category, slug=slug) if slug else None
    if category:
        products = products.filter(category=category)
    page = Paginator(products, PAGE_SIZE).get_page(request.GET.get("page"))
    context = {"categories": Category.objects.all(), "category": category, "page": page}
    return render(request, "shop/listing.html", context)


@with_not_found_page
def product(request: HttpRequest, **lookup: int | str) -> HttpResponse:
    product = get_object_or_404(Product.objects.select_related("category"), active=True, **lookup)
    context = {
        "product": product,
        "ratings": product.reviews.aggregate(average=Avg("rating"), count=Count("*")),
        "reviews": product.reviews.order_by("-id")[:REVIEWS_SHOWN],
        "token": uuid4(),
    }
    return render(request, "shop/product.html", context)


@require_POST
@with_not_found_page
def buy(request: HttpRequest, pk: int) -> HttpResponse:
    product, form = get_object_or_404(Product, pk=pk, active=True), BuyForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Nothing was ordered. Please try again.")
        return redirect(product)
    try:
        order = product.sell(**form.cleaned_data)
    except NotSold as refusal:
        messages.error(request, str(refusal))
    else:
        messages.success(request, f"Thank you. Your order number is {order.pk}.")
    return redirect(product)


@require_POST
@with_not_found_page
def review(request: HttpRequest, pk: int) -> HttpResponse:
    product = get_object_or_404(Product, pk=pk, active=True)
    form = ReviewForm(request.POST, instance=Review(product=product))
    if form.is_valid():
        form.save()
        messages.success(request, "Thank you for your review.")
    else:
        messages.error(request, "A review takes one to five stars, and at most 200 characters.")
    return redirect(product)
