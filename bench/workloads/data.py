"""The rows, and the reads and writes that several benchmarks share."""

from django.core.management import call_command
from django.db import connection
from django.db.models import F
from django.shortcuts import get_object_or_404

from bench.models import Archived, Product

PRODUCTS, ARCHIVED, CATEGORIES = 5000, 20_000, 20
HOT = 7


def migrate() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)


def seed() -> None:
    migrate()
    with connection.cursor() as cursor:
        sql = "INSERT INTO bench_category SELECT n, 'Category ' || n FROM generate_series(1, %s) n"
        cursor.execute(sql, [CATEGORIES])
    add_rows("bench_product", 1, PRODUCTS)
    add_rows("bench_archived", 1, ARCHIVED)
    add_rows("bench_specified", 1, 100)


def add_rows(table: str, first: int, last: int) -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            f"""
            INSERT INTO {table} (
                id, category_id, name, slug, description, price, stock, weight, active, brand,
                created, updated
            )
            SELECT n, n %% %s + 1, 'Product ' || md5(n::text), 'product-' || n, repeat('A fine thing. ', 12),
                n %% 500 + 0.99, 1000000, n / 7.0, true, 'Brand ' || n %% 50, now(), now()
            FROM generate_series(%s, %s) n
            """,
            [CATEGORIES, first, last],
        )
        cursor.execute("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", [table, last])
        cursor.execute(f"VACUUM ANALYZE {table}")


def add_documents() -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO bench_document SELECT n, 'Title ' || n, repeat(md5(n::text), 3200)"
            " FROM generate_series(1, 1000) n"
        )


def get(pk: int) -> Product:
    return Product.objects.get(pk=pk)


def sell(pk: int) -> None:
    Product.objects.filter(pk=pk, stock__gt=0).update(stock=F("stock") - 1)


def save(product: Product | Archived) -> None:
    product.stock -= 1
    product.save()


def page(pk: int) -> object:
    """A product by its slug, a count, and a listing."""
    listed = Product.objects.filter(active=True).select_related("category").order_by("name", "id")
    product = get_object_or_404(Product.objects.select_related("category"), slug=f"product-{pk}", active=True)
    return product, listed.count(), list(listed[:20])


def long_page(first: int) -> None:
    """Thirty reads: rows by key, by slug and with their category, listings and counts."""
    for pk in range(first, first + 8):
        Archived.objects.get(pk=pk)
        Archived.objects.get(slug=f"product-{pk + 8}")
        Archived.objects.select_related("category").get(pk=pk + 16)
    for start in range(first, first + 30, 10):
        shelf = Archived.objects.filter(category=start % CATEGORIES + 1, pk__range=(start, start + 199))
        list(shelf.order_by("pk"))
        shelf.count()
