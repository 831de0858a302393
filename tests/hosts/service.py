"""A proxy that makes a real Redis behave like a hosted service, by rewriting the commands on their way."""

import asyncio
import hashlib
from contextlib import closing, suppress

import hiredis
from redis.crc import key_slot

from tools.servers import Proxy

# Goes before each script, whose calls then pass through `refusal`, a Lua function's body.
PRELUDE = """
local real = redis
local function refusal(command, key, ...) %s end
local function wrap(call, fail) return function(...)
  local refused = refusal(...)
  if refused then return fail({err = 'ERR ' .. refused}) end
  return call(...)
end end
local calls = {call = wrap(real.call, error), pcall = wrap(real.pcall, function(e) return e end)}
local redis = setmetatable(calls, {__index = real})
"""
STRICT = """
if command == 'INFO' then return 'This Redis command is not allowed from script' end
if command == 'TIME' or command == 'PUBLISH' then return end
for _, declared in ipairs(KEYS) do if key == declared then return end end
return 'script tried accessing undeclared key'
"""
REDIS_6 = """
if string.find(command, 'EXPIRE') and select('#', ...) > 1 then
  return 'Wrong number of args calling Redis command From Lua script'
end
"""
CROSSSLOT = b"""return redis.error_reply("ERR CROSSSLOT Keys in request don't hash to the same slot")"""


class Service(Proxy):
    def __init__(self, port, *, scripts="", info=None, sharded=False):
        """`scripts` is the body of `refusal`, and `info` maps a section of INFO to its text."""
        super().__init__(port)
        self._prelude, self._info, self._sharded = (PRELUDE % scripts).encode(), info or {}, sharded
        self._hashes = {}
        # Seconds by which each round trip is held up.
        self.delay = 0

    async def _serve(self, from_client, to_client):
        with closing(to_client), suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(self.host, self.target_port)
            await asyncio.gather(
                self._rewrite_all(from_client, to_server), self._pump(from_server, to_client)
            )

    async def _rewrite_all(self, source, sink):
        reader = hiredis.Reader()
        with closing(sink):
            while data := await source.read(65536):
                await asyncio.sleep(self.delay)
                reader.feed(data)
                while command := reader.gets():
                    sink.write(hiredis.pack_command(self._rewrite(*command)))

    def _rewrite(self, verb, *arguments):
        if verb == b"INFO" and arguments and arguments[0].decode() in self._info:
            return b"ECHO", self._info[arguments[0].decode()]
        if verb not in (b"EVAL", b"EVALSHA"):
            return verb, *arguments
        script, count, *rest = arguments
        if self._sharded and len(set(map(key_slot, rest[: int(count)]))) > 1:
            return b"EVAL", CROSSSLOT, 0
        if verb == b"EVALSHA":
            return verb, self._hashes.get(script, script), count, *rest
        self._hashes[sha_of(script)] = sha_of(self._prelude + script)
        return verb, self._prelude + script, count, *rest


def sha_of(source):
    return hashlib.sha1(source).hexdigest().encode()
