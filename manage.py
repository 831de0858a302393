#!/usr/bin/env python3
"""Django's command line for the shop. While `make demo` runs, it uses the demo's database and Redis."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

VENV = Path(__file__).resolve().parent / ".venv"


def main() -> None:
    if not all(map(find_spec, ["django", "msgspec", "redis"])):
        # `make demo` installs them in a virtual environment, which this shell may not have activated.
        python = VENV / "bin/python"
        if Path(sys.executable) == python or not python.exists():
            raise SystemExit("The shop's packages are not installed. Run: make demo")
        os.execv(python, [str(python), *sys.argv])
    from django.core.management import execute_from_command_line

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tools.demo_settings")
    execute_from_command_line(sys.argv)


if __name__ == "__main__":
    main()
