"""Ordinary Django views. The listings are reused whole, and the product page in parts."""

from collections.abc import Callable
from functools import wraps
from uuid import UUID, uuid4

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import Avg, OuterRef, Prefetch, Subquery
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import resolve
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from shop.forms import BuyForm, ReviewForm
from shop.models import AlreadyOrdered, Category, NotSold, Offer, Order, Product, Review

PAGE_SIZE = 20
REVIEWS_SHOWN = 5


def with_not_found_page(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Show the shop's own page for a 404. Under DEBUG, Django would show its technical one."""

    @wraps(view)
    def wrapper(request: HttpRequest, **kwargs: object) -> HttpResponse:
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
    number = request.GET.get("page", "")
    # Django would give the last page for a number below 1.
    page = Paginator(products, PAGE_SIZE).get_page(number if number.lstrip("0").isdecimal() else 1)
    context = {"categories": Category.objects.all(), "category": category, "page": page}
    return render(request, "shop/listing.html", context)


@never_cache  # its forms have a token that is good for one order, so the Back button must get a new page too
@with_not_found_page
def product(request: HttpRequest, **lookup: int | str) -> HttpResponse:
    product = get_object_or_404(Product.objects.select_related("category"), active=True, **lookup)
    context = {
        "product": product,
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
        product.sell(**form.cleaned_data)
    except AlreadyOrdered as repeated:
        messages.info(request, str(repeated))
    except NotSold as refusal:
        messages.error(request, str(refusal))
        return redirect(product)
    else:
        messages.success(request, "Thank you.")
    # To a page with no Buy button, on which the second half of a double click could land.
    return redirect("order", form.cleaned_data["token"])


@with_not_found_page
def order(request: HttpRequest, token: UUID) -> HttpResponse:
    return render(request, "shop/order.html", {"order": get_object_or_404(Order, token=token)})


@require_POST
@with_not_found_page
def review(request: HttpRequest, pk: int) -> HttpResponse:
    product, form = get_object_or_404(Product, pk=pk, active=True), ReviewForm(request.POST)
    if form.is_valid():
        token = form.cleaned_data.pop("token")
        Review.objects.get_or_create(token=token, defaults={"product": product, **form.cleaned_data})
        messages.success(request, "Thank you for your review.")
    else:
        messages.error(request, "A review takes one to five stars, and at most 200 characters.")
    return redirect(product)


@with_not_found_page
def elsewhere(request: HttpRequest, rest: str) -> HttpResponse:
    """Any other address. Matching it keeps Django from adding a missing slash, so that is done here."""
    if resolve(f"/{rest}/").url_name == "elsewhere":
        raise Http404
    return redirect(request.get_full_path(force_append_slash=True), permanent=True)
