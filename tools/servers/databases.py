"""Database servers. `database(name)` is an entry for Django's DATABASES; `create(name)` makes it first."""

import os
import pwd
import signal
import subprocess
from pathlib import Path
from typing import Any

from tools.servers.process import Server, Service, find_program


class SQLite(Service):
    """No server, only a folder: files in WAL mode, which several processes can share."""

    @staticmethod
    def programs() -> list[Path]:
        return []

    def database(self, name: str) -> dict[str, Any]:
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(self.directory / f"{name}.sqlite3"),
            "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF", "timeout": 20},
        }

    def create(self, name: str) -> dict[str, Any]:
        return self.database(name)

    def _open(self) -> None:
        self.directory = self._make_directory()


class PostgreSQL(Server):
    # PostgreSQL's own crash-like stop. SIGKILL would leave its shared memory behind.
    kill_signal = signal.SIGQUIT

    def __init__(self, *, fsync: bool = False) -> None:
        self.fsync = fsync

    @staticmethod
    def programs() -> list[Path]:
        # Debian keeps the server's programs off PATH.
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        folder = find_program("initdb", also_in=debian).resolve().parent
        return [find_program(str(folder / name)) for name in ("initdb", "postgres", "createdb", "pg_isready")]

    def database(self, name: str) -> dict[str, Any]:
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name,
            "USER": "postgres",
            "HOST": self.host,
            "PORT": self.port,
        }

    def create(self, name: str) -> dict[str, Any]:
        self._run(self._createdb, *self._address(), name)
        return self.database(name)

    def _account(self) -> dict[str, Any]:
        if os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")  # PostgreSQL refuses to run as root
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _prepare(self) -> None:
        initdb, self._postgres, self._createdb, self._pg_isready = self.programs()
        if account := self._account():
            os.chown(self.directory, account["user"], account["group"])
        self._run(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")

    def _command(self) -> list[str | Path]:
        return [
            self._postgres,
            *("-D", "data", "-h", self.host, "-p", str(self.port)),
            "--unix_socket_directories=",
            "--max_connections=300",
            f"--fsync={'on' if self.fsync else 'off'}",
        ]

    def _address(self) -> list[str]:
        return ["-h", self.host, "-p", str(self.port), "-U", "postgres"]

    def _is_ready(self) -> bool:
        return subprocess.call([self._pg_isready, "--quiet", *self._address()]) == 0


class MariaDB(Server):
    @staticmethod
    def programs() -> list[Path]:
        names = ("mariadb-install-db", "mariadbd", "mariadb-admin")
        return [find_program(name, also_in=[Path("/usr/sbin")]) for name in names]

    def database(self, name: str) -> dict[str, Any]:
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": name,
            "USER": "root",
            "HOST": self.host,
            "PORT": self.port,
        }

    def create(self, name: str) -> dict[str, Any]:
        self._run(*self._admin_command(), "create", name)
        return self.database(name)

    def _options(self) -> list[str]:
        return [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            # A server that starts deletes the temporary tables it finds, even another server's.
            f"--tmpdir={self.directory}",
            "--innodb-log-file-size=16M",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-flush-method=nosync",
            "--debug-no-sync",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]

    def _prepare(self) -> None:
        install, self._mariadbd, self._admin = self.programs()
        self._run(install, *self._options(), "--auth-root-authentication-method=normal", "--skip-test-db")

    def _command(self) -> list[str | Path]:
        return [
            self._mariadbd,
            *self._options(),
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            "--character-set-server=utf8mb4",
            "--max-connections=300",
        ]

    def _admin_command(self) -> list[str | Path]:
        return [self._admin, "--no-defaults", f"--host={self.host}", f"--port={self.port}", "--user=root"]

    def _is_ready(self) -> bool:
        ping = subprocess.run([*self._admin_command(), "ping"], capture_output=True, check=False)
        return ping.returncode == 0


DATABASE_SERVERS: dict[str, type[SQLite | PostgreSQL | MariaDB]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mariadb": MariaDB,
}
