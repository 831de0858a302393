"""The demo's web server. The flash sale runs a second one, without the cache."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from django.db import connection

from shop.reads import QueryCounter

QUERIES_HEADER = "X-SQL-Queries"
CROWD = "flash-sale"


class WebServer(ThreadedWSGIServer):
    request_queue_size = 1024  # runserver's 10 would turn a crowd away


class RequestHandler(WSGIRequestHandler):
    disable_nagle_algorithm = True  # or every page on a kept-alive connection takes 40 ms

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """The crowd and the dashboard's refreshes would drown every other line."""
        agent = getattr(self, "headers", {}).get("User-Agent")
        if agent != CROWD and "/dashboard/live/" not in self.requestline:
            super().log_request(code, size)


def listen(port: int) -> WebServer:
    try:
        return WebServer(("127.0.0.1", port), RequestHandler)
    except (OSError, OverflowError) as error:
        raise SystemExit(f"Can't serve on port {port}: {error}. Choose another: make demo PORT=...") from None


def application() -> Callable[..., Iterable[bytes]]:
    """The shop, with a header on every response that says how many queries it took."""
    shop = StaticFilesHandler(get_wsgi_application())
    # The request's own line says 404 already.
    logging.getLogger("django.request").addFilter(lambda record: getattr(record, "status_code", 0) != 404)

    def counting(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        queries = QueryCounter()

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            return start_response(status, [*headers, (QUERIES_HEADER, str(queries.count))], exc_info)

        with connection.execute_wrapper(queries):
            return shop(environ, start)

    return counting
