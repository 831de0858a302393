"""A TCP proxy that cuts its clients off from a local server, while others still reach it."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any

from tools.servers.process import HOST, Service


class Proxy(Service):
    """`Proxy(redis.port)`. Clients connect to its `port` instead."""

    host = HOST

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port

    @property
    def url(self) -> str:
        return f"redis://{self.host}:{self.port}/0"

    def cut(self) -> None:
        """Pass nothing either way and close nothing: clients see only silence."""
        self._call(self._set_passing(False))

    def mend(self) -> None:
        """Pass traffic again. What was sent meanwhile arrives late, as it does when a network heals."""
        self._call(self._set_passing(True))

    def _open(self) -> None:
        self.port = self._claim_port()
        self._passing = asyncio.Event()
        self._loop = self._cleanup.enter_context(closing(asyncio.new_event_loop()))
        thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        thread.start()
        self._cleanup.callback(thread.join, 10)
        self._cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._call(self._listen())
        self._cleanup.callback(lambda: self._call(self._close()))

    def _call(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(10)

    async def _set_passing(self, passing: bool) -> None:
        if passing:
            self._passing.set()
        else:
            self._passing.clear()

    async def _listen(self) -> None:
        self._passing.set()
        self._listener = await asyncio.start_server(self._serve, self.host, self.port)

    async def _close(self) -> None:
        self._listener.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        # Python 3.11 logs an error for a connection handler that ends by cancellation.
        with closing(to_client), suppress(OSError, asyncio.CancelledError):
            await self._passing.wait()
            from_server, to_server = await asyncio.open_connection(self.host, self.target_port)
            await asyncio.gather(self._pump(from_client, to_server), self._pump(from_server, to_client))

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with closing(sink):
            with suppress(OSError):
                while data := await source.read(65536):
                    await self._passing.wait()
                    sink.write(data)
                    await sink.drain()
            await self._passing.wait()
