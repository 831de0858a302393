"""The program behind `Delay`. It uses select(), since epoll and asyncio round a wait up to a millisecond."""

import select
import socket
import sys
from collections import deque
from contextlib import suppress
from time import monotonic


def relay(host: str, port: int, target_port: int, seconds: float) -> None:
    listener = socket.create_server((host, port))
    peers: dict[socket.socket, socket.socket] = {}
    # When it is due, for whom, and the bytes. No bytes means that the sender has hung up.
    in_flight: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        wait = max(0, in_flight[0][0] - monotonic()) if in_flight else None
        for source in select.select([listener, *peers], [], [], wait)[0]:
            if source is listener:
                peers |= _connect(listener.accept()[0], (host, target_port))
                continue
            due, data = monotonic() + seconds, b""
            with suppress(OSError):
                data = source.recv(1 << 16)
            in_flight.append((due, peers[source] if data else peers.pop(source), data))
        while in_flight and in_flight[0][0] <= monotonic():
            _, sink, data = in_flight.popleft()
            with suppress(OSError):
                if data:
                    sink.sendall(data)
                else:
                    sink.shutdown(socket.SHUT_WR)


def _connect(client: socket.socket, target: tuple[str, int]) -> dict[socket.socket, socket.socket]:
    try:
        server = socket.create_connection(target)
    except OSError:
        client.close()
        return {}
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return {client: server, server: client}


if __name__ == "__main__":
    relay(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
