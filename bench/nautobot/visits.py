"""What a system's process runs: a script's and a tenant's calls of the API, and an engineer's pages."""

import random
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from django.test import Client
from nautobot.dcim.models import Device
from nautobot.users.models import Token, User

from bench.journeys.measuring import Step, measure, measure_warm
from bench.journeys.results import MIXED, Block

# What differs between two systems' renderings of one page: CSRF tokens, the times of writes, and ages.
VOLATILE = re.compile(r"\b[a-zA-Z0-9]{64}\b|\d{4}-\d\d-\d\d[T ][\d:.]+|\d+:\d\d [ap]\.m\.|(\d+\xa0\w+(, )?)+")
WRITE_EVERY, SWITCHES = 20, 10

# For each kind of read: its weight in the mixed traffic, who sends it, and its path for one switch.
READS = {
    "a device": (25, "script", "/api/dcim/devices/{0.pk}/"),
    "a device by name, with its context": (
        15,
        "script",
        "/api/dcim/devices/?name={0.name}&include=config_context",
    ),
    "a device's interfaces": (15, "script", "/api/dcim/interfaces/?device_id={0.pk}"),
    "50 devices": (8, "script", "/api/dcim/devices/?limit=50"),
    "a campus's devices, nested": (5, "script", "/api/dcim/devices/?location={0.location_id}&depth=1"),
    "addresses": (7, "script", "/api/ipam/ip-addresses/?limit=25"),
    "locations": (5, "script", "/api/dcim/locations/"),
    "a tenant's devices": (5, "tenant", "/api/dcim/devices/?limit=25"),
    "a device's page": (10, "engineer", "/dcim/devices/{0.pk}/"),
    "a campus's page": (5, "engineer", "/dcim/locations/{0.location_id}/"),
}


def _request(client: Client, path: str, changes: dict[str, str] | None = None) -> str:
    response = client.patch(path, changes, "application/json") if changes else client.get(path)
    assert response.status_code == 200, (path, response.status_code, response.content[:300])
    return response.content.decode()


class Visits:
    def begin(self, requests: int) -> None:
        self._clients = {
            token.user.username: Client(
                headers={"Authorization": f"Token {token.key}", "Accept": "application/json"}
            )
            for token in Token.objects.all()
        }
        self._clients["engineer"] = Client()
        self._clients["engineer"].force_login(User.objects.get(username="engineer"))
        self._switches = list(Device.objects.order_by("name"))[::7][:SWITCHES]
        self._blocks = self._measure_all(requests)
        for kind in READS:  # which imports the views and loads the templates
            self._read(kind, self._switches[0])[1]()

    def next_block(self) -> Block | None:
        return next(self._blocks, None)

    def _measure_all(self, requests: int) -> Iterator[Block]:
        for kind in READS:
            yield measure_warm(self._read(kind, self._switches[0]), VOLATILE)
        # In one turn, since the minute for which a page is kept would pass during the others' turns.
        yield measure(MIXED, list(self._mixed(requests)), VOLATILE)

    def _mixed(self, requests: int) -> Iterator[Step]:
        rng, weights = random.Random(3), [weight for weight, *_ in READS.values()]
        for number in range(requests):
            (switch,) = rng.choices(self._switches, [1 / rank for rank in range(1, SWITCHES + 1)])
            if number % WRITE_EVERY == WRITE_EVERY // 2:
                yield self._write(number // WRITE_EVERY, switch)
            else:
                yield self._read(rng.choices(list(READS), weights)[0], switch)

    def _read(self, kind: str, switch: Any) -> Step:
        _, who, path = READS[kind]
        return kind, partial(_request, self._clients[who], path.format(switch))

    def _write(self, number: int, switch: Any) -> Step:
        path, field = [
            (f"/api/dcim/devices/{switch.pk}/", "serial"),
            (f"/api/dcim/interfaces/{switch.interfaces.get(name='port1').pk}/", "description"),
            (f"/api/dcim/locations/{switch.location_id}/", "description"),
        ][number % 3]
        return "a change", partial(_request, self._clients["script"], path, {field: f"Change {number}"})


visits = Visits()
