"""What the triggers cost an outside writer: `python -m tools.trigger_costs postgresql|mariadb|mysql|sqlite`.

Two tables alike, one of them guarded, take turns. The loops run inside the server, and commit each statement
without waiting for the disk, so nothing hides the triggers' share. Each figure is the CPU time, as Linux
counts it, of the best of several rounds.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from time import process_time

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models

from cacheguard.databases.base.connections import execute_untracked
from tools.servers import DATABASE_SERVERS
from tools.servers.databases import MySQL

ROUNDS, STATEMENTS = 5, 2000


def run(sql: str) -> None:
    execute_untracked(connection, sql)


def cpu_time() -> float:
    """Return the seconds that the server has computed for."""
    if connection.vendor == "sqlite":
        return process_time()
    if connection.vendor == "postgresql":
        pid = execute_untracked(connection, "SELECT pg_backend_pid()")[0][0]
    else:
        pid = Path(execute_untracked(connection, "SELECT @@pid_file")[0][0]).read_text().strip()
    return (
        sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def make_tables() -> None:
    from cacheguard import GuardedManager
    from cacheguard.databases.installation import install

    call_command("migrate", verbosity=0)
    for name, manager in [("plain", models.Manager[models.Model]), ("guarded", GuardedManager)]:
        meta = type("Meta", (), {"app_label": "cacheguard", "db_table": name})
        fields = {
            "name": models.CharField(max_length=50),
            "stock": models.IntegerField(),
            "objects": manager(),
        }
        with connection.schema_editor() as editor:
            editor.create_model(type(name, (models.Model,), {**fields, "Meta": meta, "__module__": __name__}))
    assert not install(connection)


def repeated(sql: str) -> Callable[[], None]:
    """Return a function that runs the statement many times, with `i` counting from 1."""
    if connection.vendor == "postgresql":
        run("SET synchronous_commit = off")
        return lambda: run(f"DO $$ BEGIN FOR i IN 1 .. {STATEMENTS} LOOP {sql}; COMMIT; END LOOP; END $$")
    if connection.vendor == "mysql":
        run("SET GLOBAL innodb_flush_log_at_trx_commit = 0")
        run("DROP PROCEDURE IF EXISTS repeated")
        loop = f"WHILE i <= {STATEMENTS} DO {sql}; SET i = i + 1; END WHILE"
        run(f"CREATE PROCEDURE repeated() BEGIN DECLARE i INT DEFAULT 1; {loop}; END")
        return lambda: run("CALL repeated()")
    text = sql.replace(" i)", " :i)")
    return lambda: connection.connection.executemany(text, ({"i": i + 1} for i in range(STATEMENTS)))


def compare(work: str, prepare: Callable[[str], Callable[[], None]], count: int) -> None:
    best = {"plain": float("inf"), "guarded": float("inf")}
    for table in list(best) * ROUNDS:
        write, began = prepare(table), cpu_time()
        write()
        best[table] = min(best[table], (cpu_time() - began) / count * 1e6)
        run(f"{'DELETE FROM' if connection.vendor == 'sqlite' else 'TRUNCATE'} cacheguard_change")
    plain, guarded = best.values()
    print(f"{work}: {plain:.1f} µs, and {guarded:.1f} µs guarded ({guarded / plain:.1f} times)")


def main(name: str) -> None:
    import_module("pymysql").install_as_MySQLdb()
    with (DATABASE_SERVERS | {"mysql": MySQL})[name]() as server:
        settings.configure(
            DATABASES={"default": server.create("costs")},
            INSTALLED_APPS=["cacheguard"],
            DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        )
        django.setup()
        make_tables()
        compare(
            "insert one row",
            lambda table: repeated(f"INSERT INTO {table} (name, stock) VALUES ('a', i)"),
            STATEMENTS,
        )
        compare(
            "update one row",
            lambda table: repeated(f"UPDATE {table} SET stock = stock + 1 WHERE (id = i)"),
            STATEMENTS,
        )
        for table in ("plain", "guarded") * 2:
            run(f"INSERT INTO {table} (name, stock) SELECT name, stock FROM {table}")
        rows = 4 * ROUNDS * STATEMENTS
        compare(
            f"update {rows:,} rows, each",
            lambda table: lambda: run(f"UPDATE {table} SET stock = stock + 1"),
            rows,
        )


if __name__ == "__main__":
    main(sys.argv[1])
