"""Fetches a suite with pip or apt, once, into a folder that git ignores."""

import hashlib
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from conformance.suites import Suite

CHECKOUT = Path(__file__).resolve().parent.parent
STORE = (CHECKOUT / ".conformance").resolve()
# A stable release, so that the suites don't change.
DEBIAN = "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main"  # noqa: E501


class FetchError(Exception):
    pass


class Fetched(NamedTuple):
    root: Path
    packages: Path


def digest(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:16]


def fetch(suite: Suite) -> Fetched:
    folder = STORE / f"{suite.name}-{digest(suite.source, suite.needs, sys.implementation.cache_tag)}"
    if not folder.exists():
        STORE.mkdir(exist_ok=True)
        (STORE / ".gitignore").write_text("*\n")
        with TemporaryDirectory(dir=STORE) as temporary:
            _fetch_into(Path(temporary), suite).rename(folder)
    (source,) = (folder / "source").iterdir()
    if suite.emptied:
        (source / suite.emptied).write_text("")
    return Fetched(source / suite.root, folder / "packages")


def _fetch_into(work: Path, suite: Suite) -> Path:
    if suite.in_debian:
        _apt(work, "update")
        _apt(work, "source", "--download-only", "--tar-only", suite.source)
    else:
        _pip(work, "download", "--no-binary", suite.source.partition("==")[0], suite.source)
    (archive,) = work.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(work / "suite" / "source", filter="data")
    if suite.needs:
        _pip(work, "install", "--target", "suite/packages", *suite.needs)
    return work / "suite"


def _pip(work: Path, command: str, *arguments: str) -> None:
    _run(work, sys.executable, "-m", "pip", command, "--no-deps", *arguments)


def _apt(work: Path, *arguments: str) -> None:
    """With lists of its own, so that it needs no root and changes nothing in the system."""
    (work / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    (work / "sources.list").write_text(DEBIAN + "\n")
    options = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::Cache": work,
    }
    _run(work, "apt-get", *(f"-o{name}={value}" for name, value in options.items()), *arguments)


def _run(work: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    if done.returncode:
        raise FetchError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
