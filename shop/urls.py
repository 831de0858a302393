from django.contrib import admin
from django.urls import path

from shop import views
from shop.reads import show_reads

urlpatterns = [
    path("", show_reads(views.listing), name="listing"),
    path("categories/<slug:slug>/", show_reads(views.listing), name="category"),
    path("products/<int:pk>/", show_reads(views.product), name="product"),
    path("products/<int:pk>/buy/", views.buy, name="buy"),
    path("products/<int:pk>/review/", views.review, name="review"),
    path("p/<slug:slug>/", show_reads(views.product), name="product-by-slug"),
    path("admin/", admin.site.urls),
]
