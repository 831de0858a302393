import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.processes import ROOT


@contextmanager
def gunicorn(application, *options, **environment):
    """Yields the server's URL. Keyword arguments are its environment variables."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", application, "--no-control-socket", *options]
        with subprocess.Popen(
            [*command, f"--bind=fd://{listener.fileno()}"],
            cwd=ROOT,
            env=os.environ | {"DJANGO_SETTINGS_MODULE": "tests.operations.settings"} | environment,
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.terminate()
