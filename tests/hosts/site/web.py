import os

from asgiref.sync import sync_to_async
from django.http import JsonResponse
from django.urls import path

from tests.hosts.site.work import Item, visit


def view(request, pk, stock=None):
    return JsonResponse(visit(pk, stock))


async def async_view(request, pk, stock=None):
    seen = await sync_to_async(visit)(pk, stock)
    seen["stocks"] = sorted({*seen["stocks"], (await Item.objects.aget(pk=pk)).stock})
    return JsonResponse(seen)


chosen = async_view if "ASYNC_VIEWS" in os.environ else view
urlpatterns = [path("<int:pk>/", chosen), path("<int:pk>/<int:stock>/", chosen)]
