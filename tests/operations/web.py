"""A project's URLs, and its WSGI application, for the tests of the metrics and the toolbar."""

import os

from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

application = get_wsgi_application()

from cacheguard.operations.metrics import MetricsView  # noqa: E402
from tests.app.models import Item  # noqa: E402


def item(request, pk):
    list(Item.objects.filter(pk=pk))
    return HttpResponse(str(os.getpid()))


urlpatterns = [
    path("items/<int:pk>", item),
    path("metrics", MetricsView.as_view(token="t0ken")),
    path("tokenless", MetricsView.as_view()),
]
