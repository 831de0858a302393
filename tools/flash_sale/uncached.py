"""The demo's twin: the same code, server, settings and database, but no cache. It ends with its input."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings

from tools.demo_web import application, listen


@contextmanager
def uncached_shop() -> Iterator[int]:
    """Yields its port."""
    command = [sys.executable, "-m", __name__]
    # In a session of its own, so that Ctrl-C reaches only us.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as twin:
        assert twin.stdout is not None
        if not (port := twin.stdout.readline()):
            raise SystemExit("The shop without the cache did not start.")
        yield int(port)


def main() -> None:
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    with listen(0) as server:
        server.set_app(application())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(server.server_port, flush=True)
        sys.stdin.read()
        server.shutdown()


if __name__ == "__main__":
    main()
