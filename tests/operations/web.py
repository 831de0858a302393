"""A project's URLs, and its WSGI application, for the tests that start a web server."""

import os

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import include, path

application = StaticFilesHandler(get_wsgi_application())

from cacheguard.operations.metrics import MetricsView  # noqa: E402
from tests.app.models import Item  # noqa: E402


def item(request, pk):
    list(Item.objects.filter(pk=pk))
    return HttpResponse(str(os.getpid()))


urlpatterns = [
    path("items/<int:pk>", item),
    path("metrics", MetricsView.as_view(token="t0ken")),
    path("tokenless", MetricsView.as_view()),
    path("", include("shop.urls")),
]
