from django.contrib import admin
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.listing, name="listing"),
    path("categories/<slug:slug>/", views.listing, name="category"),
    path("products/<int:pk>/", views.product, name="product"),
    path("products/<int:pk>/buy/", views.buy, name="buy"),
    path("products/<int:pk>/review/", views.review, name="review"),
    path("p/<slug:slug>/", views.product, name="product-by-slug"),
    path("orders/<uuid:token>/", views.order, name="order"),
    path("admin/", admin.site.urls),
    path("<path:rest>", views.elsewhere, name="elsewhere"),
]
