"""Runs one part of a suite in a process of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import django
import msgspec

from conformance.records import JOB_VARIABLE, Job, Results
from conformance.sources import CHECKOUT, STORE, digest, fetch
from conformance.suites import Suite
from tools.servers import DATABASE_SERVERS, Redis

# The files of ours that a run without cacheguard uses.
_PLAIN_FILES = ("django_settings.py", "plugin.py", "records.py", "settings.py")


class RunError(Exception):
    pass


class Runner(ExitStack):
    """Holds the servers."""

    def __init__(self, database: str, keyword: str, sabotage: str) -> None:
        super().__init__()
        self._database, self._keyword, self._sabotage = database, keyword, sabotage

    def __enter__(self) -> "Runner":
        with ExitStack() as stack:
            self._redis = stack.enter_context(Redis())
            self._server = DATABASE_SERVERS[self._database]()
            stack.enter_context(self._server)
            self._folder = Path(stack.enter_context(TemporaryDirectory()))
            self.push(stack.pop_all())
        return self

    def plain(self, suite: Suite, path: str) -> Results:
        """Its results are kept for as long as nothing that they depend on changes."""
        code = [(CHECKOUT / "conformance" / name).read_text() for name in _PLAIN_FILES]
        installed = sorted(each.name for each in Path(sys.prefix).glob("lib/*/site-packages/*.dist-info"))
        inputs = suite.source, suite.needs, suite.settings, suite.seed, path, self._database, self._keyword
        kept = STORE / "plain" / f"{digest(inputs, code, sys.version, django.__version__, installed)}.json"
        if not kept.exists():
            results = self._run(suite, path, redis_url="")
            kept.parent.mkdir(exist_ok=True)
            kept.write_bytes(results)
        return msgspec.json.decode(kept.read_bytes(), type=Results)

    def guarded(self, suite: Suite, path: str) -> Results:
        with self._redis.client() as client:
            client.flushall()
        return msgspec.json.decode(self._run(suite, path, self._redis.url), type=Results)

    def _run(self, suite: Suite, path: str, redis_url: str) -> bytes:
        fetched, results = fetch(suite), self._folder / "results.json"
        results.unlink(missing_ok=True)
        databases = {alias: self._server.database(alias) for alias in ("default", "other", "secondary")}
        if self._database == "sqlite":  # in a file, as a site's is
            for database in databases.values():
                database["TEST"] = {"NAME": f"{database['NAME']}.test"}
        job = Job(suite.name, path, databases, redis_url, self._sabotage, self._keyword, str(results))
        imports = fetched.packages, fetched.root, CHECKOUT, os.environ.get("PYTHONPATH")
        environment = {
            **os.environ,
            JOB_VARIABLE: msgspec.json.encode(job).decode(),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, imports))),
            "TMPDIR": str(self._folder),
        }
        plugins = ["pytest_django.plugin", "pytest_timeout", "conformance.plugin"] + [
            "conformance.guarded_plugin"
        ] * bool(redis_url)
        command = [
            *(sys.executable, "-P", "-m", "pytest", path, "-k", self._keyword, "--ds=conformance.settings"),
            *(f"-p{plugin}" for plugin in [*plugins, "no:cacheprovider", "no:warnings", "no:logging"]),
            *("--config-file", os.devnull, "--rootdir=.", "--confcutdir=.", "--import-mode=append"),
            *("--override-ini=python_files=test*.py", "--override-ini=django_find_project=false"),
            *("--assert=plain", "--timeout=300", "--tb=native", "--continue-on-collection-errors"),
        ]
        done = subprocess.run(
            command,
            cwd=fetched.root,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if not results.exists():
            output = done.stdout[-3000:] + done.stderr[-3000:]
            raise RunError(f"{suite.name}:{path} did not run to its end:\n{output}")
        return results.read_bytes()
