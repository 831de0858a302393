"""Database servers. `database(name)` is an entry for Django's DATABASES; `create(name)` makes it first."""

import os
import pwd
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tools.servers.process import Server, ServerError, Service, find_program, wait_until


def _output(command: Sequence[str | Path], script: str = "") -> str:
    done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise ServerError(f"{Path(command[0]).name} failed:\n{done.stderr}")
    return done.stdout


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

    def __init__(self, *arguments: str, fsync: bool = False) -> None:
        self.arguments = arguments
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
        self._run(self._program("createdb"), *self._address(), name)
        return self.database(name)

    def execute(self, name: str, sql: str) -> str:
        """Run a script in the database `name` with psql, and return what it selects."""
        return self._client("psql", "-XqAt", "--set=ON_ERROR_STOP=1", name, script=sql).strip()

    def dump(self, name: str, *options: str) -> str:
        """Return a script that `execute()` restores the database from."""
        return self._client("pg_dump", *options, name)

    def _client(self, program: str, *arguments: str, script: str = "") -> str:
        return _output([self._program(program), *self._address(), *arguments], script)

    def _program(self, name: str) -> Path:
        return self.programs()[0].with_name(name)

    def _account(self) -> dict[str, Any]:
        if os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")  # PostgreSQL refuses to run as root
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _prepare(self) -> None:
        if account := self._account():
            os.chown(self.directory, account["user"], account["group"])
        self._make_data()

    def _make_data(self) -> None:
        initdb = self._program("initdb")
        self._run(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")

    def _command(self) -> list[str | Path]:
        return [
            self._program("postgres"),
            *("-D", "data", "-h", self.host, "-p", str(self.port)),
            "--unix_socket_directories=",
            "--max_connections=300",
            f"--fsync={'on' if self.fsync else 'off'}",
            *self.arguments,
        ]

    def _address(self) -> list[str]:
        return ["-h", self.host, "-p", str(self.port), "-U", "postgres"]

    def _is_ready(self) -> bool:
        return subprocess.call([self._program("pg_isready"), "--quiet", *self._address()]) == 0


class PostgreSQLStandby(PostgreSQL):
    """An asynchronous standby of a running server."""

    def __init__(self, primary: PostgreSQL) -> None:
        super().__init__(*primary.arguments, fsync=primary.fsync)
        self.primary = primary

    def fall_behind(self) -> None:
        """Stop following the primary, whose later commits are then lost in a failover."""
        self.execute("postgres", "ALTER SYSTEM SET primary_conninfo = ''; SELECT pg_reload_conf()")
        receivers = "SELECT count(*) FROM pg_stat_wal_receiver"
        wait_until(lambda: self.execute("postgres", receivers) == "0", "the standby to stop following")

    def promote(self) -> None:
        self.execute("postgres", "SELECT pg_promote()")

    def _make_data(self) -> None:
        backup = self._program("pg_basebackup")
        self._run(backup, *self.primary._address(), "-D", "data", "-R", "--checkpoint=fast", "--no-sync")


class MariaDB(Server):
    # The programs' names begin with this.
    brand = "mariadb"
    _admin, _dump = "mariadb-admin", "mariadb-dump"
    # Snapshot isolation is the default from 11.6 on.
    _own_options: Sequence[str] = (
        "--innodb-log-file-size=16M",
        "--debug-no-sync",
        "--loose-innodb-snapshot-isolation=ON",
    )

    @classmethod
    def programs(cls) -> list[Path]:
        return [find_program(name, also_in=[Path("/usr/sbin")]) for name in (f"{cls.brand}d", cls._admin)]

    def database(self, name: str) -> dict[str, Any]:
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": name,
            "USER": "root",
            "HOST": self.host,
            "PORT": self.port,
        }

    def create(self, name: str) -> dict[str, Any]:
        self._run(*self._client(self._admin), "create", name)
        return self.database(name)

    def execute(self, name: str, sql: str, user: str = "root") -> str:
        """Run a script in the database `name` with the server's own client, and return what it selects."""
        return _output([*self._client(self.brand, user), "--skip-column-names", name], sql).strip()

    def dump(self, name: str, *options: str) -> str:
        """Return a script that `execute()` restores the database from."""
        return _output([*self._client(self._dump), *options, name])

    def _options(self) -> list[str]:
        return [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            # A server that starts deletes the temporary tables it finds, even another server's.
            f"--tmpdir={self.directory}",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-flush-method=nosync",
            *self._own_options,
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]

    def _prepare(self) -> None:
        install = find_program("mariadb-install-db")
        self._run(install, *self._options(), "--auth-root-authentication-method=normal", "--skip-test-db")

    def _command(self) -> list[str | Path]:
        return [
            self.programs()[0],
            *self._options(),
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            "--character-set-server=utf8mb4",
            "--max-connections=300",
        ]

    def _client(self, name: str, user: str = "root") -> list[str | Path]:
        return [
            find_program(name),
            "--no-defaults",
            f"--host={self.host}",
            f"--port={self.port}",
            f"--user={user}",
        ]

    def _is_ready(self) -> bool:
        ping = subprocess.run([*self._client(self._admin), "ping"], capture_output=True, check=False)
        return ping.returncode == 0


class MySQL(MariaDB):
    brand = "mysql"
    _admin, _dump = "mysqladmin", "mysqldump"
    _own_options = (
        "--loose-mysqlx=OFF",
        "--secure-file-priv=NULL",
        "--sync-binlog=0",
        "--log-bin-trust-function-creators",
    )

    def _prepare(self) -> None:
        self._run(self.programs()[0], *self._options(), "--initialize-insecure")


DATABASE_SERVERS: dict[str, type[SQLite | PostgreSQL | MariaDB]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mariadb": MariaDB,
}
