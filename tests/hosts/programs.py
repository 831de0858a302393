"""Each host as a private server, whose `visit` has one of its workers run `site.work.visit`."""

import json
import os
import secrets
import signal
import socket
import sys
from pathlib import Path
from subprocess import TimeoutExpired
from urllib.request import ProxyHandler, build_opener

from celery import Celery
from rq import Queue

from tests.processes import ROOT
from tools.servers import PostgreSQL, Redis
from tools.servers.process import Server, find_program


class Listening(Server):
    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0


class Host(Listening):
    # For when the tests themselves are killed: its workers would outlive a SIGKILL.
    kill_signal = signal.SIGTERM
    # What it always says as it ends.
    farewell = ""

    def __init__(self, *arguments, **environment):
        self.arguments = arguments
        self.environment = {"DJANGO_SETTINGS_MODULE": "tests.hosts.site.settings", **environment}
        self.environment["PYTHONFAULTHANDLER"] = "1"

    def __exit__(self, *exc_info):
        print(self._log())  # which pytest shows if the test failed
        super().__exit__(*exc_info)

    def kill(self):
        """With its workers, which are in the process group that it leads."""
        if self._process is not None and self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        super().kill()

    def stop(self):
        """Ask it to end, as a supervisor would. Returns its exit status and all that it wrote."""
        self._process.terminate()
        try:
            self._process.wait(15)
        except TimeoutExpired:
            self._process.send_signal(signal.SIGABRT)  # so that its log says where it hangs
        return self._process.wait(30), self._log().replace(self.farewell, "").strip()

    def visit(self, pk, stock=None):
        url = f"http://{self.host}:{self.port}/{pk}/" + ("" if stock is None else f"{stock}/")
        with build_opener(ProxyHandler({})).open(url, b"" if stock else None, timeout=30) as response:
            return json.load(response)

    def _prepare(self):
        """It needs no files."""

    def _account(self):
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        home = str(self.directory)
        return {"env": {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HOME": home, **self.environment}}


class Gunicorn(Host):
    def _command(self):
        options = f"--bind={self.host}:{self.port} --workers=2 --preload --log-level=warning"
        return [sys.executable, "-m", "gunicorn", *options.split(), *self.arguments, "tests.hosts.site.wsgi"]


class Uvicorn(Host):
    def _command(self):
        options = f"--host={self.host} --port={self.port} --workers=2 --lifespan=off --log-level=warning"
        return [sys.executable, "-m", "uvicorn", *options.split(), "tests.hosts.site.asgi:application"]


class JobRunner(Host):
    def visit(self, pk, stock=None):
        results = secrets.token_hex(8)
        self._enqueue(results, pk, stock)
        with self.broker.client() as client:
            for _ in range(30):
                if result := client.blpop(results, 1):
                    return json.loads(result[1])
        raise TimeoutError(f"The job gave no result:\n{self._log()}")

    def _prepare(self):
        self.broker = Redis().__enter__()
        # The worker stops first, or it would wait for its broker.
        self._cleanup.callback(lambda: (self.kill(), self.broker.__exit__()))
        self.environment["BROKER_URL"] = self.broker.url

    def _command(self):
        return [sys.executable, "-m", "tests.hosts.site.jobs", self.name]

    def _is_ready(self):
        return True  # jobs wait in the queue


class CeleryWorker(JobRunner):
    name = "celery"
    farewell = "worker: Warm shutdown (MainProcess)"

    def _enqueue(self, *arguments):
        with Celery(broker=self.broker.url, set_as_current=False, fixups=[]) as app:
            app.send_task("visit", arguments)


class RQWorker(JobRunner):
    name = "rq"

    def _enqueue(self, *arguments):
        with self.broker.client() as client:
            Queue(connection=client).enqueue("tests.hosts.site.jobs.visit", *arguments)


class PgBouncer(Listening):
    """In transaction mode, so that a connection's state is handed from one client to the next."""

    _account = PostgreSQL._account

    def __init__(self, postgresql, pool_size):
        self._postgresql, self._pool_size = postgresql, pool_size

    def _prepare(self):
        self.directory.chmod(0o755)
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={self._postgresql.host} port={self._postgresql.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {self.host}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {self._pool_size}\n"
        )

    def _command(self):
        return [find_program("pgbouncer", also_in=[Path("/usr/sbin")]), "pgbouncer.ini"]

    def databases(self):
        """The tests' DATABASES, through the pooler."""
        direct = json.loads(os.environ["TEST_DATABASES"])
        pooled = {"PORT": self.port, "DISABLE_SERVER_SIDE_CURSORS": True}
        return json.dumps({alias: each | pooled for alias, each in direct.items()})
