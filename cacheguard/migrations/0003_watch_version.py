from django.db import migrations


class Migration(migrations.Migration):
    """Renames a column that every audit reads, so that only the release which has migrated serves.

    The records and the grants stay. Either release reads the other's records as whole tables.
    """

    dependencies = [("cacheguard", "0002_triggers")]

    operations = [
        migrations.RenameField("Watch", "fingerprint", "version"),
        # The previous release would overlook some records. Without watches, it invalidates every table.
        migrations.RunSQL([], ["DELETE FROM cacheguard_watch", "DELETE FROM cacheguard_change"]),
    ]
