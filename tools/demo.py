"""Serve the shop on 127.0.0.1 with a Redis of its own, until Ctrl-C."""

import argparse
import os
import secrets
import signal
from contextlib import suppress

import django
from django.core.management import call_command
from redis import RedisError

from cacheguard.core.runtime import close_runtimes
from tools import demo_state
from tools.demo_web import application, listen
from tools.servers import Redis, ServerError


def share_redis(redis: Redis, url: str) -> None:
    """Tell other processes where our Redis is, and let them have it stopped and started."""

    def publish(redis_pid: int | None) -> None:
        demo_state.publish(demo_state.Demo(os.getpid(), url, redis.url, redis_pid))

    def stop(*_: object) -> None:
        # A snapshot keeps the dashboard's figures and the pins. It also brings old values back.
        with suppress(RedisError), redis.client() as client:
            client.save()
        redis.kill()
        publish(None)

    def start(*_: object) -> None:
        redis.start()
        publish(redis.pid)

    signal.signal(demo_state.STOP_REDIS, stop)
    signal.signal(demo_state.START_REDIS, start)
    publish(redis.pid)


def reset_admin() -> str:
    from django.contrib.auth.models import User

    password = secrets.token_hex(8)
    admin, _ = User.objects.get_or_create(username="admin", defaults={"is_staff": True, "is_superuser": True})
    admin.set_password(password)
    admin.save()
    return password


def serve(port: int) -> None:
    with demo_state.claim(), listen(port) as server, Redis() as redis:
        url = f"http://127.0.0.1:{server.server_port}/"
        share_redis(redis, url)
        os.environ["DJANGO_SETTINGS_MODULE"] = "tools.demo_settings"
        django.setup()
        call_command("migrate", verbosity=0, skip_checks=False)
        call_command("seed")
        server.set_app(application())
        print(
            f"\n  Shop      {url}\n"
            f"  Admin     {url}admin/\n"
            f"  Dashboard {url}admin/cacheguard/dashboard/\n"
            "  User      admin\n"
            f"  Password  {reset_admin()}\n\n"
            "`make flash-sale`, in another terminal, sends a crowd. Ctrl-C stops the shop and its Redis.",
            flush=True,
        )
        try:
            server.serve_forever()
        finally:
            close_runtimes()  # before Redis goes, or that would be logged as an outage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            serve(port)
    except ServerError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
