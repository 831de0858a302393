"""Real child processes on the test database and Redis, steered step by step so that a race needs no sleep.

def slow_read(pk):                  # at module level, so that the child can import it
    product = Product.objects.get(pk=pk)
    pause("read")
    return product.name

child = spawn()
child.start(slow_read, 7)
child.wait_at("read")
...                                 # the child stands still
child.resume()
assert child.result() == "Lamp"
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import django

ROOT = Path(__file__).parent.parent
TIMEOUT = 30

_parent = None
_pausing = threading.Lock()


class ChildError(Exception):
    """The child died, was not where the test expected it, or raised something that can't be sent back."""


class Child:
    def __init__(self, **environment):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from tests.processes import serve; serve({theirs.fileno()})"],
                cwd=ROOT,
                env={**os.environ, "DJANGO_SETTINGS_MODULE": "tests.settings", **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The system hangs up on a stopped process group once it is orphaned, so even a frozen
                # child doesn't outlive us.
                process_group=0,
            )
        self.pid = self._process.pid
        self._busy = self._frozen = False

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        try:
            if not (self._busy or self._frozen):
                self.exit()
        finally:
            self.kill()

    def call(self, function, /, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def start(self, function, /, *args, **kwargs):
        if self._busy:
            raise ChildError("The result of the last call has not been collected.")
        self._pipe.send((function, args, kwargs))
        self._busy = True

    def result(self, timeout=TIMEOUT):
        """Return what the function returned, or raise what it raised."""
        event, value = self._receive(timeout)
        if event == "paused":
            raise ChildError(f"Expected a result, but the child paused at {value!r}.")
        return value

    def wait_at(self, point, timeout=TIMEOUT):
        """Return once the function has called `pause(point)`."""
        event, value = self._receive(timeout)
        if (event, value) != ("paused", point):
            raise ChildError(f"Expected a pause at {point!r}, but the child {event}: {value!r}.")

    def resume(self):
        self._pipe.send(None)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)
        self._frozen = True

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
        self._frozen = False

    def exit(self):
        """Let an idle child end normally, with its exit handlers, and return its status."""
        self._pipe.close()
        return self._process.wait(TIMEOUT)

    def kill(self):
        self._process.kill()
        self.exit()

    def _receive(self, timeout):
        if not self._pipe.poll(timeout):
            raise TimeoutError(f"The child said nothing for {timeout} s.")
        try:
            event, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildError(f"The child ended with status {self._process.wait(TIMEOUT)}.") from None
        self._busy = event == "paused"
        if event == "raised":
            error, child_traceback = value
            error.add_note(f"In the child process:\n{child_traceback}")
            raise error
        return event, value


def pause(point):
    """In a child, from any thread: stand still until the parent calls `resume()`."""
    with _pausing:
        _parent.send(("paused", point))
        if not _parent.poll(2 * TIMEOUT):
            raise TimeoutError(f"The parent never resumed the child at {point!r}.")
        _parent.recv()


def serve(descriptor):
    global _parent  # noqa: PLW0603
    _parent = Connection(descriptor)
    django.setup()
    with suppress(EOFError, ConnectionError):
        while True:
            _parent.send_bytes(_answer(_parent.recv_bytes()))


def _answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps(("returned", function(*args, **kwargs)))
    except BaseException as error:  # pytest's own failures are not Exceptions
        return pickle.dumps(("raised", (_portable(error), traceback.format_exc())))


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ChildError(repr(error))
