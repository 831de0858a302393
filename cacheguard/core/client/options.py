"""Reads an entry of `CACHES`, whether it was written for django-redis or for Django's own `RedisCache`."""

import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlparse

import redis
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from redis.connection import parse_url

# An entry of `CACHES`, its OPTIONS, or the arguments of a connection.
Options = Mapping[str, Any]

TIMEOUTS = ("socket_timeout", "socket_connect_timeout")

_FLAGS = ("CLUSTER", "LOCAL", "IGNORE_EXCEPTIONS", "CLOSE_CONNECTION", "REPLICA_READ_ONLY")
_FLAG_WORDS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off", "", "none"), False
)
_DICTS = ("CONNECTION_POOL_KWARGS", "SENTINEL_KWARGS", "REDIS_CLIENT_KWARGS")
_CLASSES = (
    *("CLIENT_CLASS", "SERIALIZER", "COMPRESSOR", "CONNECTION_FACTORY"),
    *("CONNECTION_POOL_CLASS", "PARSER_CLASS", "REDIS_CLIENT_CLASS"),
)
_SERVER = ("SENTINELS", "SENTINEL_KWARGS", "CLUSTER", "USERNAME", "PASSWORD", "CONNECTION_POOL_KWARGS")
_KNOWN = {*_FLAGS, *_DICTS, *_CLASSES, *_SERVER, *map(str.upper, TIMEOUTS), "JITTER", "PICKLE_VERSION"}
_DJANGO_CLASSES = {"pool_class": "CONNECTION_POOL_CLASS", "parser_class": "PARSER_CLASS"}
# A semicolon may also be part of a password.
_URL_SEPARATOR = re.compile(r",|;(?=\s*(?:rediss?|unix)://)")


class BadOption(ImproperlyConfigured, ValueError):
    """A cache's LOCATION or OPTIONS can't be read. The message never quotes a URL or a password."""


def normalize(params: Options) -> dict[str, Any]:
    """Return the entry as django-redis spells it, with a list for LOCATION and with every value checked."""
    options = params.get("OPTIONS", {})
    if not isinstance(options, Mapping):
        raise BadOption("OPTIONS must be a dict.")
    for name in _DICTS:
        if not isinstance(options.get(name) or {}, Mapping):
            raise BadOption(f"{name} must be a dict.")
    options = _from_django(options)
    options |= {name: read_flag(name, options[name]) for name in _FLAGS if name in options}
    _check_values(options)
    return {**params, "LOCATION": _urls(params.get("LOCATION", "")), "OPTIONS": options}


def server_of(params: Options) -> str:
    """Return a text that is equal for two entries only if they name the same keys on the same server."""
    try:
        params = normalize(params)
    except BadOption:  # it may be another backend's entry
        return repr(params)
    named = [params["OPTIONS"].get(name) for name in _SERVER]
    return repr((params["LOCATION"], params.get("KEY_PREFIX", ""), named))


def alias_of(params: Options) -> str:
    """Return the first alias that names this entry's server, for the log."""
    server = server_of(params)
    return next((alias for alias, other in settings.CACHES.items() if server_of(other) == server), "")


def read_flag(name: str, value: object) -> bool:
    """Read a boolean, which may have come from the environment as text."""
    if (flag := _FLAG_WORDS.get(str(value).strip().lower())) is None:
        raise BadOption(f"{name} must be True or False, not {value!r}.")
    return flag


def own_timeouts(params: Options) -> dict[str, float]:
    """Return the timeouts that a normalized entry sets for itself, with django-redis's precedence."""
    options = params["OPTIONS"]
    given = options.get("CONNECTION_POOL_KWARGS", {}) | parse(params["LOCATION"][0])
    timeouts = {
        name: seconds for name in TIMEOUTS if (seconds := given.get(name) or options.get(name.upper()))
    }
    if "socket_timeout" in timeouts:
        timeouts.setdefault("socket_connect_timeout", timeouts["socket_timeout"])
    return timeouts


def parse(url: str) -> dict[str, Any]:
    """Return the connection arguments that a URL holds."""
    # The parser's own message may quote a password, so it must not be chained either.
    with suppress(ValueError):
        arguments = dict(parse_url(url))  # type: ignore[no-untyped-call]
        # redis-py takes a path that is no number for database 0.
        if "path" in arguments or "db" in arguments or not urlparse(url).path.strip("/"):
            return arguments
    raise BadOption(
        "LOCATION must be a URL such as redis://host:6379/0, rediss://host:6380/0 or unix:///path. "
        "Characters such as / ? # and , in a password must be percent-encoded."
    )


def unknown_options(params: Options) -> list[str]:
    """Return the keys of a normalized entry's OPTIONS that neither we nor django-redis read. The site may."""
    return sorted(map(str, params["OPTIONS"].keys() - _KNOWN - {"serializer"}))


def meant_option(name: str) -> str | None:
    """Return the option that an unknown one seems to be a misspelling of."""
    return _closest(name, _KNOWN | _connection_arguments())


def unknown_arguments(params: Options) -> Iterator[str]:
    """Describe each argument for the connections that redis-py would refuse, or that would have no effect."""
    options, arguments = params["OPTIONS"], _connection_arguments()
    given = {name for url in params["LOCATION"] for name in parse(url)}
    for name in (given | options.get("CONNECTION_POOL_KWARGS", {}).keys()) - arguments:
        if name == "ssl":
            yield "The option 'ssl' is not read. For TLS, start LOCATION with rediss://."
        elif not (options.get("CLUSTER") and name in inspect.signature(redis.RedisCluster).parameters):
            yield _unknown(name, _KNOWN | arguments)
    for name in options.get("SENTINEL_KWARGS", {}):
        if name not in inspect.signature(redis.Redis).parameters:
            yield _unknown(name, arguments)


def has_own_classes(params: Options) -> bool:
    """Say whether a normalized entry names a class of the project's, which may read options of its own."""
    options = params["OPTIONS"]
    paths = [options[name] for name in _CLASSES if options.get(name)]
    if connection_class := options.get("CONNECTION_POOL_KWARGS", {}).get("connection_class"):
        paths.append(_path_of(connection_class))
    paths += filter(None, [getattr(settings, "DJANGO_REDIS_CONNECTION_FACTORY", None)])
    return not all(path.startswith(("django_redis.", "redis.")) for path in paths)


def _closest(name: str, known: set[str]) -> str | None:
    spelled = {each.lower(): each for each in sorted(known)}
    close = difflib.get_close_matches(name.lower(), spelled, n=1, cutoff=0.8)
    return spelled[close[0]] if close else None


def _unknown(name: str, known: set[str]) -> str:
    meant = _closest(name, known)
    return f"The option {name!r} is unknown." + (f" Did you mean {meant!r}?" if meant else "")


@cache
def _connection_arguments() -> set[str]:
    """Return the keyword arguments that the installed redis-py's pools and connections take."""
    classes = (redis.SSLConnection, redis.UnixDomainSocketConnection, redis.BlockingConnectionPool)
    names = {
        parameter.name
        for each in classes
        for base in each.__mro__
        if "__init__" in vars(base)
        for parameter in inspect.signature(vars(base)["__init__"]).parameters.values()
        if parameter.default is not parameter.empty
    }
    return names | {"is_master", "check_connection"}  # of Redis Sentinel's pool


def _urls(location: object) -> list[str]:
    parts = _URL_SEPARATOR.split(location) if isinstance(location, str) else location
    if not (parts and isinstance(parts, list | tuple | set) and all(isinstance(url, str) for url in parts)):
        raise BadOption("LOCATION must be a URL, or a list of URLs.")
    urls = [url.strip() for url in parts]
    for url in urls:
        parse(url)
    return urls


def _path_of(named: str | type) -> str:
    return named if isinstance(named, str) else f"{named.__module__}.{named.__qualname__}"


def _from_django(given: Options) -> dict[str, Any]:
    """Django's backend has its options in lower case, and hands most of them to the connection pool."""
    options = {name: value for name, value in given.items() if value is not None}
    pool = dict(options.pop("CONNECTION_POOL_KWARGS", None) or {})
    for name in [name for name in options if str(name).islower() and name != "serializer"]:
        value = options.pop(name)
        if name in _DJANGO_CLASSES:
            options[_DJANGO_CLASSES[name]] = _path_of(value)
        else:
            pool[name] = value
    if "db" in pool:
        if not str(pool["db"]).isdecimal():
            raise BadOption(f"db must be the number of a database, not {pool['db']!r}.")
        pool["db"] = int(pool["db"])
    for name in pool.keys() & {"decode_responses", "socket_keepalive", "ssl_check_hostname"}:
        pool[name] = read_flag(name, pool[name])
    return options | ({"CONNECTION_POOL_KWARGS": pool} if pool else {})


def _is_address(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and str(value[1]).isdecimal()


def _check_values(options: Options) -> None:
    for name in TIMEOUTS:
        for seconds in (options.get(name.upper()), options.get("CONNECTION_POOL_KWARGS", {}).get(name)):
            if seconds and (not isinstance(seconds, int | float) or seconds < 0):
                raise BadOption(f"{name.upper()} must be seconds above 0, not {seconds!r}.")
    jitter = options.get("JITTER", 0)
    if not isinstance(jitter, int | float) or not 0 <= jitter < 1:
        raise BadOption(f"JITTER must be at least 0 and below 1, not {jitter!r}.")
    sentinels = options.get("SENTINELS", ())
    if not isinstance(sentinels, list | tuple) or not all(map(_is_address, sentinels)):
        raise BadOption('SENTINELS must be a list of pairs, such as [("host", 26379)].')
    if sentinels and options.get("CLUSTER"):
        raise BadOption("SENTINELS and CLUSTER exclude each other.")
    for name in _CLASSES:
        if not isinstance(options.get(name, ""), str):
            raise BadOption(f"{name} must be the dotted path of a class.")
