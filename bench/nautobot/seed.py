"""A network of 8 campuses with 160 switches and 1,280 ports, and three accounts."""

from typing import Any

from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.test import override_settings
from nautobot.extras.management import populate_status_choices
from nautobot.extras.models import Status
from nautobot.ipam.models import get_default_namespace

CAMPUSES, SWITCHES, PORTS = 8, 20, 8


def make(label: str, /, **fields: object) -> Any:
    return apps.get_model(label).objects.create(**fields)


def make_for(labels: str, label: str, /, **fields: object) -> Any:
    """Make something that has to name the models which it applies to."""
    made = make(label, **fields)
    made.content_types.set(_types(labels))
    return made


def _types(labels: str) -> list[ContentType]:
    return [ContentType.objects.get_for_model(apps.get_model(label)) for label in labels.split()]


def _without_migrations() -> override_settings:
    """Nautobot's take many minutes, so its tables are made straight from its models."""
    others = [app.label for app in apps.get_app_configs() if app.label != "cacheguard"]
    return override_settings(MIGRATION_MODULES=dict.fromkeys(others))


def migrate() -> None:
    with _without_migrations():
        call_command("migrate", run_syncdb=True, skip_checks=True, verbosity=0)


def seed() -> None:
    migrate()
    populate_status_choices(verbosity=0)
    _add_network()
    _add_accounts()


def _add_network() -> None:
    active = {"status": Status.objects.get(name="Active")}
    routed = {"namespace": get_default_namespace(), **active}
    make_for("dcim.Device", "extras.CustomField", key="contract", label="Contract", type="text")
    tags = [make_for("dcim.Device", "extras.Tag", name=name) for name in ("monitored", "leased", "spare")]
    roles = [make_for("dcim.Device", "extras.Role", name=name) for name in ("access", "distribution")]
    make("extras.ConfigContext", name="Everywhere", weight=10, data={"syslog": "logs.example.com"})
    make("extras.ConfigContext", name="Access", weight=20, data={"port_security": True}).roles.add(roles[0])
    model = make("dcim.DeviceType", manufacturer=make("dcim.Manufacturer", name="Acme"), model="Switch 8")
    for port in range(PORTS):
        make("dcim.InterfaceTemplate", device_type=model, name=f"port{port}", type="1000base-t")
    country = make("dcim.LocationType", name="Country")
    kind = make_for("dcim.Device ipam.Prefix", "dcim.LocationType", name="Campus", parent=country)
    countries = [
        make("dcim.Location", name=name, location_type=country, **active) for name in ("Chile", "Ghana")
    ]
    tenants = [make("tenancy.Tenant", name=name) for name in ("Library", "Hospital", "School")]
    for number in range(CAMPUSES):
        owned = {"tenant": tenants[number % 3]}
        campus = make(
            "dcim.Location",
            name=f"campus{number}",
            location_type=kind,
            parent=countries[number % 2],
            **active,
            **owned,
        )
        make("ipam.Prefix", prefix=f"172.16.{number}.0/24", location=campus, **routed, **owned)
        for n in range(SWITCHES):
            switch = make(
                "dcim.Device",
                name=f"campus{number}-switch{n:02}",
                device_type=model,
                role=roles[n % 5 == 0],
                location=campus,
                _custom_field_data={"contract": f"C-{number}"},
                **active,
                **owned,
            )
            switch.tags.add(tags[n % 3])
            switch.primary_ip4 = make(
                "ipam.IPAddress", address=f"172.16.{number}.{n + 1}/24", **routed, **owned
            )
            switch.interfaces.get(name="port0").add_ip_addresses(switch.primary_ip4)
            switch.save()


def _add_accounts() -> None:
    """An engineer and a script may change the network. A tenant may see its own switches."""
    engineer, script, tenant = (
        make("users.User", username=name) for name in ("engineer", "script", "tenant")
    )
    for user in (script, tenant):
        make("users.Token", user=user, write_enabled=True)
    network = make("users.ObjectPermission", name="Network", actions=["view", "change"])
    network.object_types.set(ContentType.objects.filter(app_label__in=["dcim", "extras", "ipam", "tenancy"]))
    network.users.add(engineer, script)
    own = make(
        "users.ObjectPermission", name="Own", actions=["view"], constraints={"tenant__name": "Library"}
    )
    own.object_types.set(_types("dcim.Device"))
    own.users.add(tenant)
