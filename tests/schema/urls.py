from django.contrib import admin
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from tests.app.models import Item

site = admin.AdminSite(name="back_office")
site.register(Item, fields=["name"])


@csrf_exempt
def rename(request, pk):
    """Reads the row and saves all of it, as a REST framework's PATCH does."""
    item = Item.objects.in_bulk([pk]).get(pk)
    if item and request.method == "PATCH":
        item.name = "renamed"
        item.save()
    return HttpResponse(item.stock if item else "missing")


@csrf_exempt
def read_twice(request):
    return HttpResponse(Item.objects.get(pk=1).stock + Item.objects.get(pk=2).stock)


@csrf_exempt
async def read_in_a_loop(request):
    return HttpResponse((await Item.objects.aget(pk=1)).stock)


@csrf_exempt
def stream(request):
    return StreamingHttpResponse(Item.objects.get(pk=pk).stock for pk in (2, 1))


@csrf_exempt
async def stream_in_a_loop(request):
    return StreamingHttpResponse((await Item.objects.aget(pk=pk)).stock for pk in (2, 1))


urlpatterns = [
    path("items/<int:pk>/", rename),
    path("twice/", read_twice),
    path("async/", read_in_a_loop),
    path("stream/", stream),
    path("async-stream/", stream_in_a_loop),
    path("office/", site.urls),
]
