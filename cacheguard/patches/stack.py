"""Gives a request's frames one piece of memory, so that the depth which our patches add costs nothing.

CPython keeps frames in chunks of 16 KB. It maps a new chunk whenever a call crosses the end of the last, and
unmaps it on return. A loop at just that depth pays two system calls and a page fault for every call, and a
few more frames can move a site's loops there. This is python/cpython#142183, which 3.11 and 3.12 still have.
"""

from collections.abc import Callable


def with_room(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return run(*args, **kwargs)


# A frame that is larger than a chunk gets one of twice its size. The other half holds about 1,000 more.
with_room.__code__ = with_room.__code__.replace(co_stacksize=2**14)
