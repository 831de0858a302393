from typing import Any

from django.db import migrations

from cacheguard.databases.migrating import triggers_sql


class ShowTriggers(migrations.RunSQL):
    """Changes nothing. It is there for `sqlmigrate`."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: object, to_state: object
    ) -> None:
        if schema_editor.collect_sql:
            schema_editor.collected_sql += triggers_sql(schema_editor.connection)


class Migration(migrations.Migration):
    """Renames a column that every audit reads, so that only the release which has migrated serves.

    The records and the grants stay. Either release reads the other's records as whole tables.
    """

    dependencies = [("cacheguard", "0002_triggers")]

    operations = [
        migrations.RenameField("Watch", "fingerprint", "version"),
        # The previous release would overlook some records. Without watches, it invalidates every table.
        migrations.RunSQL([], ["DELETE FROM cacheguard_watch", "DELETE FROM cacheguard_change"]),
        ShowTriggers([], []),
    ]
