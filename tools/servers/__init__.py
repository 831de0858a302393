"""Private servers for the demo, the tests and the benchmarks: on loopback, and gone when their owner is."""

from tools.servers.cluster import RedisCluster
from tools.servers.databases import DATABASE_SERVERS, MariaDB, PostgreSQL, PostgreSQLStandby, SQLite
from tools.servers.delay import Delay
from tools.servers.process import ServerError, wait_until
from tools.servers.proxy import Proxy
from tools.servers.sentinel import RedisSentinelGroup
from tools.servers.standalone import Redis

__all__ = [
    "DATABASE_SERVERS",
    "Delay",
    "MariaDB",
    "PostgreSQL",
    "PostgreSQLStandby",
    "Proxy",
    "Redis",
    "RedisCluster",
    "RedisSentinelGroup",
    "SQLite",
    "ServerError",
    "wait_until",
]
